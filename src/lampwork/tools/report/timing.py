"""`time_kernels`: where a call's time goes, and how near each kernel is to what the machine can do."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lampwork.dispatch.entries.interpreter import extension
from lampwork.ir.sizes import evaluate
from lampwork.runtime.program import TimedLaunch, TimedRun, stopwatch
from lampwork.runtime.replay.context import forward_context, get_forward_context
from lampwork.tools.report.ceilings import Ceilings, ceilings_in_force

_LINE_WIDTH, _MOST_THREADS = 70, 1024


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
    tasks: int = 0
    """In a simulation, those of all its launches."""
    busy_seconds: float = 0.0
    """In a simulation, the time that those tasks took together."""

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
    threads: int | None = None
    """How many were simulated."""

    @property
    def busy_share(self) -> float:
        """In a simulation, the share of the threads' time in kernels that they spend on tasks."""
        offered = sum(one.seconds for one in self.kernels) * (self.threads or 0)
        return sum(one.busy_seconds for one in self.kernels) / offered if offered else 0.0

    def __str__(self) -> str:
        return self._simulation(self.threads) if self.threads else self._measurement()

    def _simulation(self, threads: int) -> str:
        rows = [("ms", "launches", "tasks each", "busy", "kernel", "shape", "line")]
        for one in self.kernels:
            busy = min(one.busy_seconds / one.seconds / threads, 1) if one.seconds else 1
            rows.append(
                (
                    f"{1e3 * one.seconds:.3f}",
                    str(one.launches),
                    str(one.tasks // one.launches),
                    f"{busy:.0%}",
                    *_names(one),
                )
            )
        inside = sum(one.seconds for one in self.kernels)
        return _table(
            f"{1e3 * inside:.3f} ms in kernels on {threads} simulated threads, {self.busy_share:.0%} busy", rows
        )

    def _measurement(self) -> str:
        inside = sum(one.seconds for one in self.kernels)
        rows = [("ms", "share", "launches", "GFLOP/s", "GB/s", "of ceiling", "kernel", "shape", "line")]
        for one in self.kernels:
            figures = f"{1e3 * one.seconds:.3f}", f"{one.seconds / self.seconds:.1%}", str(one.launches)
            rates = (f"{amount / one.seconds / 1e9:.1f}" for amount in (one.operations, one.bytes))
            rows.append((*figures, *rates, "{:.0%} {:7}".format(*one.against(self.ceilings)), *_names(one)))  # type: ignore[arg-type]
        return _table(
            f"{1e3 * self.seconds:.3f} ms a call, {1e3 * inside:.3f} ms in kernels; ceilings {self.ceilings}", rows
        )


def _names(one: KernelTime) -> tuple[str, str, str]:
    place, _, text = one.line.partition(": ")
    return one.kernel, "x".join(map(str, one.shape)), f"{Path(place).name} {text}"[:_LINE_WIDTH]


def _table(headline: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    template = "  ".join(
        f"{{:{side}{width}}}" for side, width in zip("<<<".rjust(len(widths), ">"), widths, strict=True)
    )
    return "\n".join([headline, *(template.format(*row).rstrip() for row in rows)])


def time_kernels(call: Callable[[], Any], *, repeats: int = 10, threads: int | None = None) -> KernelTimes:
    """Times each native kernel that `call` runs on this thread, as in `time_kernels(lambda: fast(x))`.

    It calls once to warm up, and gives the medians of `repeats` more calls. Threads wait after every kernel meanwhile,
    and nothing is replayed.

    threads: simulates a team of this size. One thread runs and times all of that team's tasks.
    """
    if not callable(call):
        raise TypeError(f"time_kernels takes a function of no arguments, such as `lambda: fast(x)`, not {call!r}")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a whole number, at least 1, not {repeats!r}")
    if threads is not None and (type(threads) is not int or not 0 < threads <= _MOST_THREADS):
        raise ValueError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    call()
    extension.wait()
    rounds, totals, context = [], [], get_forward_context()
    for _ in range(repeats):
        with forward_context(context.metadata, replay=False, key=context.key), stopwatch(threads) as timed_runs:
            start = time.perf_counter()
            call()
            totals.append(time.perf_counter() - start)
        rounds.append(timed_runs)

    tallies = list(map(_tally, rounds))
    kernels = []
    for key, launches in tallies[-1].items():
        kernel, line, shape, operations, size = key
        count, tasks = sum(one.repeats for one in launches), sum(one.tasks for one in launches)
        seconds = (
            statistics.median(sum(one.nanoseconds for one in tally[key]) for tally in tallies if key in tally) / 1e9
        )
        busy = (
            statistics.median(sum(one.busy_nanoseconds for one in tally[key]) for tally in tallies if key in tally)
            / 1e9
        )
        kernels.append(KernelTime(kernel, line, shape, count, seconds, count * operations, count * size, tasks, busy))
    kernels.sort(key=lambda one: -one.seconds)
    return KernelTimes(kernels, statistics.median(totals), ceilings_in_force(), threads)


def _tally(timed_runs: list[TimedRun]) -> dict[tuple[Any, ...], list[TimedLaunch]]:
    """The launches, by their kernel, line, shape, operations and bytes."""
    found: defaultdict[tuple[Any, ...], list[TimedLaunch]] = defaultdict(list)
    for run in timed_runs:
        workload, slots, _ = run
        values: Any = {symbol: slots[slot] for symbol, slot in workload.symbols}
        keys = []
        for job in workload.jobs:
            *shape, operations, size = (evaluate(one, values) for one in (*job.shape, job.operations, job.bytes))
            keys.append((job.kernel, job.line, tuple(shape), operations, size))
        for launch in run.launches:
            found[keys[launch.job]].append(launch)
    return found
