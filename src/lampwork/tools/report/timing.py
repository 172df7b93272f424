"""`time_kernels`: where a call's time goes, and how near each kernel is to what the machine can do."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lampwork.dispatch.entries.interpreter import extension
from lampwork.ir.sizes import evaluate
from lampwork.runtime.program import TimedRun, stopwatch
from lampwork.runtime.replay.context import forward_context, get_forward_context
from lampwork.tools.report.ceilings import Ceilings, ceilings_in_force

_LINE_WIDTH = 70


@dataclass(frozen=True)
class KernelTime:
    """All launches of one kernel, for one line of the user's code and one shape, within a call."""

    kernel: str
    """The name of its function in `explain(...).source`."""
    line: str
    shape: tuple[int, ...]
    launches: int
    seconds: float
    operations: int
    bytes: int

    def against(self, ceilings: Ceilings) -> tuple[float, str]:
        """The share of the nearer ceiling that it reaches, and which that is."""
        least = {
            "compute": self.operations / ceilings.operations_per_second,
            "memory": self.bytes / ceilings.bytes_per_second,
        }
        bound = max(least, key=least.__getitem__)
        return least[bound] / self.seconds, bound


@dataclass(frozen=True)
class KernelTimes:
    kernels: list[KernelTime]
    """The slowest first."""
    seconds: float
    """The time of a whole call, with its guards and whatever runs in torch."""
    ceilings: Ceilings

    def __str__(self) -> str:
        inside = sum(one.seconds for one in self.kernels)
        rows = [("ms", "share", "launches", "GFLOP/s", "GB/s", "of ceiling", "kernel", "shape", "line")]
        for one in self.kernels:
            figures = f"{1e3 * one.seconds:.3f}", f"{one.seconds / self.seconds:.1%}", str(one.launches)
            rates = (f"{amount / one.seconds / 1e9:.1f}" for amount in (one.operations, one.bytes))
            place, _, text = one.line.partition(": ")
            names = one.kernel, "x".join(map(str, one.shape)), f"{Path(place).name} {text}"[:_LINE_WIDTH]
            rows.append((*figures, *rates, "{:.0%} {:7}".format(*one.against(self.ceilings)), *names))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(">>>>>><<<", widths, strict=True))
        table = (template.format(*row) for row in rows)
        headline = f"{1e3 * self.seconds:.3f} ms a call, {1e3 * inside:.3f} ms in kernels; ceilings {self.ceilings}"
        return "\n".join([headline, *map(str.rstrip, table)])


def time_kernels(call: Callable[[], Any], *, repeats: int = 10) -> KernelTimes:
    """Times each native kernel that `call` runs on this thread, as in `time_kernels(lambda: fast(x))`.

    It calls once to warm up, and gives the medians of `repeats` more calls. Threads wait after every kernel meanwhile,
    and nothing is replayed.
    """
    if not callable(call):
        raise TypeError(f"time_kernels takes a function of no arguments, such as `lambda: fast(x)`, not {call!r}")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a whole number, at least 1, not {repeats!r}")
    call()
    extension.wait()
    rounds, totals, context = [], [], get_forward_context()
    for _ in range(repeats):
        with forward_context(context.metadata, replay=False, key=context.key), stopwatch() as timed_runs:
            start = time.perf_counter()
            call()
            totals.append(time.perf_counter() - start)
        rounds.append(timed_runs)

    tallies = list(map(_tally, rounds))
    kernels = []
    for key, launches in tallies[-1].items():
        kernel, line, shape, operations, size = key
        count, seconds = len(launches), statistics.median(sum(one[key]) for one in tallies if key in one)
        kernels.append(KernelTime(kernel, line, shape, count, seconds, count * operations, count * size))
    kernels.sort(key=lambda one: -one.seconds)
    return KernelTimes(kernels, statistics.median(totals), ceilings_in_force())


def _tally(timed_runs: list[TimedRun]) -> dict[tuple[Any, ...], list[float]]:
    """The seconds of each launch, by its kernel, line, shape, operations and bytes."""
    seconds: defaultdict[tuple[Any, ...], list[float]] = defaultdict(list)
    for run in timed_runs:
        workload, slots, _ = run
        values: Any = {symbol: slots[slot] for symbol, slot in workload.symbols}
        keys = []
        for job in workload.jobs:
            *shape, operations, size = (evaluate(one, values) for one in (*job.shape, job.operations, job.bytes))
            keys.append((job.kernel, job.line, tuple(shape), operations, size))
        for number, taken, repeats in run.launches:
            seconds[keys[number]] += [taken / 1e9 / repeats] * repeats
    return seconds
