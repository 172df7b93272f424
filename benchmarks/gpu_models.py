"""The six workloads on a GPU, in bfloat16, beside `torch.compile(mode="reduce-overhead")`: cold, warm and steady.

Each engine has a process and a cache of its own. They all import and build their models at once, and then take turns,
so that nothing else runs while one is timed.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure, workloads

OURS, THEIRS = "Lampwork", "torch.compile"
ROUNDS = 3
_CACHES = ("LAMPWORK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def is_as_exact(error: float, eagers: float) -> bool:
    """Both are distances from float32's result."""
    return error <= 2 * eagers + measure.TOLERANCE


def _load(name: str, device: torch.device) -> workloads.Workload:
    if name == "tiny":
        return nn.Sequential(nn.Linear(16, 16), nn.GELU()).to(device), (torch.randn(4, 16, device=device),)
    return workloads.cast(workloads.load(name, workloads.untrained), device, torch.float32)


@torch.no_grad()
def serve(name: str, engine: str, place: str) -> None:
    """Answers each line of its input with a line of JSON."""
    device = torch.device(place)
    model, inputs = _load(name, device)
    exact = model(*inputs)
    model, inputs = workloads.cast((model, inputs), device, torch.bfloat16)

    def call(function: Callable[..., Tensor]) -> Tensor:
        result = function(*inputs)
        torch.get_device_module(device).synchronize()
        return result

    print(json.dumps({"eager_error": measure.error_in_norm(call(model).float(), exact)}), flush=True)
    for line in sys.stdin:
        if line == "start\n":
            start = time.perf_counter()
            fast = (
                lw.compile(model, backend="triton") if engine == OURS else torch.compile(model, mode="reduce-overhead")
            )
            call(fast)
            answer: Any = {"first_s": time.perf_counter() - start}
            answer["error"] = max(measure.error_in_norm(call(fast).float(), exact) for _ in range(4))
        else:
            answer = {"ms": measure.median_ms(lambda: call(model if line == "eager\n" else fast))}  # noqa: B023
        print(json.dumps(answer), flush=True)


class _Process:
    def __init__(self, name: str, engine: str, device: torch.device, caches: str) -> None:
        environment = os.environ | {variable: f"{caches}/{name}-{variable}" for variable in _CACHES}
        command = [sys.executable, "-m", __spec__.name, name, engine, str(device)]
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, question: str | None = None) -> dict[str, Any]:
        assert self.process.stdin
        assert self.process.stdout
        if question:
            print(question, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith('{"'):
                return json.loads(line)
        raise RuntimeError(f"its process ended with status {self.process.wait()}")

    def stop(self) -> None:
        """At the end of its input, so that it finishes writing its cache."""
        self.process.communicate()


def measure_models(names: Sequence[str], device: torch.device) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as caches, contextlib.ExitStack() as stack:
        runs = [(name, engine, start) for name in names for engine in (OURS, THEIRS) for start in ("cold", "warm")]
        processes = {run: _Process(*run[:2], device, caches) for run in runs}
        for one in processes.values():
            stack.callback(one.process.kill)
        ready = {run: one.ask() for run, one in processes.items()}
        for name in names:
            try:
                yield from _compare(name, processes, ready[name, OURS, "cold"]["eager_error"])
            except RuntimeError as error:
                yield {"case": name, "engine": "Either", "ok": False, "failure": str(error)}


def _compare(name: str, processes: dict[Any, _Process], eager_error: float) -> Iterator[dict[str, Any]]:
    facts, warm = {}, {engine: processes[name, engine, "warm"] for engine in (THEIRS, OURS)}
    for engine, process in warm.items():
        cold = processes[name, engine, "cold"].ask("start")
        processes[name, engine, "cold"].stop()
        again = process.ask("start")
        facts[engine] = {
            "first_s": cold["first_s"],
            "warm_s": again["first_s"],
            "error": max(cold["error"], again["error"]),
        }
    times = {"Eager": [warm[OURS].ask("eager")["ms"]], THEIRS: [], OURS: []}
    for _ in range(ROUNDS):
        for engine, process in warm.items():
            times[engine].append(process.ask("time")["ms"])
    for engine, ms in times.items():
        found = facts.get(engine, {"first_s": 0, "error": eager_error})
        speedup, ok = times["Eager"][0] / statistics.median(ms), is_as_exact(found["error"], eager_error)
        yield {"case": name, "engine": engine, "ms": ms, "speedup": speedup, "ok": ok, **found}


if __name__ == "__main__":
    typer.run(serve)
