"""`lampwork bench`, and the measurement that `demo` shares."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

import lampwork as lw
from lampwork.cli.terminal import Announce, Outcome, Row, refusing, verdict
from lampwork.dispatch.entries.interpreter import extension
from lampwork.frontend.dynamo.records import Call
from lampwork.support import config
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.tools.diagnosis.comparison import (
    Comparison,
    compare,
    copied,
    named_leaves,
    observe_with_buffers,
    owner_of,
    tolerance_for,
)

ROUNDS, LEAST_CALLS, LEAST_SECONDS = 5, 3, 0.15


def bench(
    announce: Announce,
    call: Call,
    eager: Any,
    compile_arguments: Mapping[str, Any],
    *,
    tolerance: float | None = None,
    inductor: bool = False,
    kernels: bool = False,
) -> Outcome:
    """`eager` is what `observe_with_buffers` gave for the call."""
    announce("Compiling")
    cc_runs, start = lw.counters.cc_runs, time.perf_counter()
    fast = lw.compile(call.target, **compile_arguments)
    actual = observe_with_buffers(call, fast)
    seconds, cc_runs = time.perf_counter() - start, lw.counters.cc_runs - cc_runs
    comparison = compare(actual, eager, tolerance_for(call, tolerance))
    extension.wait()

    engines = {"eager": call.target, "compiled": fast}
    if inductor:
        announce("Compiling with torch.compile")
        with refusing("torch.compile fails on this model"):
            engines["inductor"] = torch.compile(call.target, dynamic=compile_arguments.get("dynamic"))
            observe_with_buffers(call, engines["inductor"])
    calls = {name: repeatable(call, engine) for name, engine in engines.items()}
    ms, report = _in_turns(announce, calls), lw.explain(fast)
    data = {
        "model": report.name,
        "parameters": sum(parameter.numel() for parameter in owner_of(call.target).parameters()),
        "inputs": {name: list(x.shape) for name, x in _named_inputs(call) if isinstance(x, torch.Tensor)},
        "target": choose_instruction_set(config.resolve().cpu_target).name,
        "threads": torch.get_num_threads(),
        "compile_seconds": seconds,
        "cc_runs": cc_runs,
        "kernels": report.kernels,
        "fallback_ops": report.fallback_ops,
        **agreement_data(comparison),
        **{f"{name}_ms": taken for name, taken in ms.items()},
        "speedup": ms["eager"] / ms["compiled"],
    }
    times = lw.time_kernels(calls["compiled"]) if kernels else None
    detail = {"kernel_times": list(map(vars, times.kernels))} if times else {}
    return Outcome(data | detail, _rows(data, comparison), str(times or ""), passed=comparison.difference is None)


def repeatable(call: Call, function: Callable[..., Any]) -> Callable[[], Any]:
    args, kwargs = copied((call.args, call.kwargs))

    def run() -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return run


def agreement_data(comparison: Comparison) -> dict[str, Any]:
    error = comparison.error if math.isfinite(comparison.error) else None
    return {"agrees": comparison.difference is None, "relative_error": error, "difference": comparison.difference}


def agreement_row(comparison: Comparison) -> Row:
    if comparison.difference:
        return "Result", verdict(False, "DIFFERS from eager", f": {comparison.difference}")
    return "Result", verdict(True, "agrees with eager", f" (relative error {comparison.error:.1e})")


def _named_inputs(call: Call) -> list[tuple[str, Any]]:
    return [*named_leaves(call.args, "args"), *named_leaves(call.kwargs)]


def _in_turns(announce: Announce, calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The median milliseconds of each. They take turns, so that a busy moment does not fall on one alone."""
    rounds = []
    for number in range(1, ROUNDS + 1):
        announce(f"Timing, round {number} of {ROUNDS}")
        rounds.append({name: _median_ms(call) for name, call in calls.items()})
    return {name: statistics.median(one[name] for one in rounds) for name in calls}


def _median_ms(call: Callable[[], Any]) -> float:
    seconds: list[float] = []
    deadline = time.perf_counter() + LEAST_SECONDS
    while (start := time.perf_counter()) < deadline or len(seconds) < LEAST_CALLS:
        call()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def _rows(data: dict[str, Any], comparison: Comparison) -> list[Row]:
    times = {"eager_ms": "Eager", "inductor_ms": "torch.compile", "compiled_ms": "Lampwork"}
    return [
        ("Model", f"{data['model']}, {data['parameters']:,} weights"),
        ("Inputs", ", ".join(f"{name} {shape}" for name, shape in data["inputs"].items()) or "no tensors"),
        ("CPU", f"{data['target']}, {data['threads']} threads"),
        ("First call", f"{data['compile_seconds']:.1f} s, with {data['cc_runs'] or 'no'} runs of the C compiler"),
        ("Program", f"{data['kernels']} kernels, {len(data['fallback_ops'])} operators left to torch"),
        agreement_row(comparison),
        *((label, f"{data[key]:.2f} ms") for key, label in times.items() if key in data),
        ("Speed-up", f"{data['speedup']:.2f}x over eager"),
    ]
