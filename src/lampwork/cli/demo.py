"""What `lampwork demo` measures, and how it is shown."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from rich.table import Table

import lampwork as lw
from lampwork.cli.demo_model import Transformer
from lampwork.codegen.targets import Target

VOCABULARY, TOKENS, WIDTH, HEADS, LAYERS = 1000, 32, 256, 4, 4
TOLERANCE = 1e-4
ROUNDS, CALLS = 5, 20


@dataclass(frozen=True)
class DemoResult:
    parameters: int
    target: str
    threads: int
    compile_seconds: float
    """From `compile` to the first result."""
    cc_runs: int
    kernels: int
    fallback_ops: list[str]
    relative_error: float | None
    """None if it is not a number."""
    agrees: bool
    eager_ms: float
    compiled_ms: float
    speedup: float

    def __rich__(self) -> Table:
        verdict = "[green]agrees with eager[/]" if self.agrees else "[bold red]DIFFERS from eager[/]"
        error = "not finite" if self.relative_error is None else f"{self.relative_error:.1e}"
        origin = f"{self.cc_runs} runs of the C compiler" if self.cc_runs else "no run of the C compiler"
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        table.add_row("Model", f"transformer, {LAYERS} layers, {self.parameters / 1e6:.1f}M weights, {TOKENS} tokens")
        table.add_row("CPU", f"{self.target}, {self.threads} threads")
        table.add_row("Compiled in", f"{self.compile_seconds:.1f} s ({origin})")
        table.add_row("Program", f"{self.kernels} kernels, {len(self.fallback_ops)} operators left to torch")
        table.add_row("Result", f"{verdict} (relative error {error})")
        table.add_row("Eager", f"{self.eager_ms:.2f} ms")
        table.add_row("Lampwork", f"{self.compiled_ms:.2f} ms")
        table.add_row("Speed-up", f"[bold]{self.speedup:.2f}x[/]")
        return table


def run_demo(target: Target) -> DemoResult:
    torch.manual_seed(0)
    model = Transformer(VOCABULARY, TOKENS, WIDTH, HEADS, LAYERS).eval()
    ids = torch.randint(VOCABULARY, (1, TOKENS))

    with torch.no_grad():
        expected = model(ids)
        cc_runs, start = lw.counters.cc_runs, time.perf_counter()
        fast = lw.compile(model, fullgraph=True)
        actual = fast(ids)
        compile_seconds = time.perf_counter() - start
        # The two take turns, so that a busy moment does not fall on one alone.
        rounds = [(_median_ms(model, ids), _median_ms(fast, ids)) for _ in range(ROUNDS)]

    eager_ms, compiled_ms = map(statistics.median, zip(*rounds, strict=True))
    error = float((actual - expected).abs().max() / expected.abs().max())
    report = lw.explain(fast)
    return DemoResult(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        target=target.name,
        threads=torch.get_num_threads(),
        compile_seconds=compile_seconds,
        cc_runs=lw.counters.cc_runs - cc_runs,
        kernels=report.kernels,
        fallback_ops=list(report.fallback_ops),
        relative_error=error if math.isfinite(error) else None,
        agrees=error < TOLERANCE,
        eager_ms=eager_ms,
        compiled_ms=compiled_ms,
        speedup=eager_ms / compiled_ms,
    )


def _median_ms(model: Callable[[torch.Tensor], object], ids: torch.Tensor) -> float:
    seconds = []
    for _ in range(CALLS):
        start = time.perf_counter()
        model(ids)
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)
