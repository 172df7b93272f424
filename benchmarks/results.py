"""What the comparison found, as Markdown, JSON and a chart."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.chart import bar_chart
from benchmarks.engines import ENGINES, EXPORTERS, REFERENCE, SUBJECT, USUAL
from benchmarks.measure import TOLERANCE
from benchmarks.output import MISSING, markdown_table


@dataclass
class Result:
    """One engine on one workload. `cold` and `warm` are replies from `Trial.first_call`."""

    cold: dict[str, Any] | None = None
    warm: dict[str, Any] | None = None
    rounds_ms: list[float] = field(default_factory=list)
    relative_error: float = 0.0
    """The worst of the first calls and the rounds."""
    crash: str | None = None
    tolerance: float = TOLERANCE

    @property
    def failure(self) -> str | None:
        if self.crash is None and self.relative_error >= self.tolerance:
            return f"differs from eager: relative error {self.relative_error:.1e}"
        return self.crash

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds_ms)

    @property
    def spread(self) -> float:
        return (max(self.rounds_ms) - min(self.rounds_ms)) / 2 / self.ms


Figure = Callable[[Result], float]
BEST = "the faster export engine"


@dataclass
class Comparison:
    workloads: list[str]
    engines: list[str]
    cold_starts: bool

    def __post_init__(self) -> None:
        self.results = {workload: {engine: Result() for engine in self.engines} for workload in self.workloads}

    def failures(self) -> list[str]:
        return [
            f"{workload} on {ENGINES[engine].title}: {result.failure}"
            for workload, row in self.results.items()
            for engine, result in row.items()
            if result.failure
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "results": {
                workload: {engine: dataclasses.asdict(result) for engine, result in row.items()}
                for workload, row in self.results.items()
            },
            "mean_speedup_over": {
                name: {peer: self.mean_speedup(peer, figure) for peer in self._peers(engines)}
                for name, (engines, figure) in self._timings().items()
            },
            "failures": self.failures(),
            "tables": {**self._timing_tables(), "growth": self._growth_table(), "step": self._step_table()},
        }

    def as_markdown(self) -> str:
        tables = self._timing_tables()
        sections = [
            "## Steady state, ms",
            "The median of the rounds' medians, ± half of their range.",
            tables.pop("steady"),
        ]
        for name, table in tables.items():
            sections += [f"## First call, {name} cache, s", table]
        sections += ["## Memory, MB", _MEMORY_NOTE, self._memory_table()]
        if failures := self.failures():
            sections += ["## Failures", "\n".join(f"- {failure}" for failure in failures)]
        return "\n\n".join(sections)

    def as_chart(self) -> str:
        speeds = {
            workload: {
                ENGINES[engine].title: row[REFERENCE].ms / row[engine].ms
                for engine in USUAL
                if engine in row and not (row[engine].failure or row[REFERENCE].failure)
            }
            for workload, row in self.results.items()
        }
        return bar_chart(speeds, ENGINES[SUBJECT].title)

    def speedup(self, workload: str, peer: str, figure: Figure) -> float | None:
        row = self.results[workload]
        theirs = [figure(row[name]) for name in (EXPORTERS if peer == BEST else [peer]) if not row[name].failure]
        return None if row[SUBJECT].failure or not theirs else min(theirs) / figure(row[SUBJECT])

    def mean_speedup(self, peer: str, figure: Figure) -> float | None:
        return _geometric_mean([self.speedup(workload, peer, figure) for workload in self.workloads])

    def _timings(self) -> dict[str, tuple[list[str], Figure]]:
        timings = {"steady": (self.engines, lambda result: result.ms)}
        if self.cold_starts and (compilers := [engine for engine in self.engines if ENGINES[engine].compiles]):
            timings["cold"] = (compilers, lambda result: result.cold["seconds"])
            timings["warm"] = (compilers, lambda result: result.warm["seconds"])
        return timings

    def _peers(self, engines: list[str]) -> list[str]:
        peers = [engine for engine in engines if engine != SUBJECT]
        return [] if SUBJECT not in engines else [*peers, BEST] if set(EXPORTERS) <= set(peers) else peers

    def _timing_tables(self) -> dict[str, str]:
        shown = {"steady": lambda result: f"{result.ms:.2f} ±{result.spread:.0%}"}
        return {name: self._timing_table(*timing, shown.get(name)) for name, timing in self._timings().items()}

    def _growth_table(self) -> str:
        def growth(result: Result) -> int | None:
            return None if result.failure else (result.cold or result.warm)["growth_bytes"].get("anonymous")

        rows = [
            [name, *map(_megabytes, [(row[REFERENCE].warm or {}).get("weight_bytes"), *map(growth, row.values())])]
            for name, row in self.results.items()
        ]
        return markdown_table(["MB", "Weights", *(ENGINES[engine].title for engine in self.engines)], rows)

    def _step_table(self) -> str:
        rows = []
        for name, row in self.results.items():
            peaks = {engine: (result.warm or {}).get("step_peak_bytes") for engine, result in row.items()}
            share = peaks[SUBJECT] / peaks[REFERENCE] if peaks.get(SUBJECT) and peaks[REFERENCE] else None
            rows.append([name, *map(_megabytes, peaks.values()), _number(share)])
        return markdown_table(["MB", *(ENGINES[engine].title for engine in self.engines), "Of eager's"], rows)

    def _timing_table(self, engines: list[str], figure: Figure, show: Callable[[Result], str] | None = None) -> str:
        columns = {"Workload": [*self.workloads, "Geometric mean"]}
        for engine in engines:
            results = [row[engine] for row in self.results.values()]
            values = [None if result.failure else figure(result) for result in results]
            cells = [
                "failed" if value is None else show(result) if show else _number(value)
                for result, value in zip(results, values, strict=True)
            ]
            columns[ENGINES[engine].title] = [*cells, _number(_geometric_mean(values))]
        for peer in self._peers(engines):
            ratios = [*(self.speedup(name, peer, figure) for name in self.workloads), self.mean_speedup(peer, figure)]
            columns[f"Over {BEST if peer == BEST else ENGINES[peer].title}"] = [_number(ratio, "x") for ratio in ratios]
        return markdown_table(list(columns), list(zip(*columns.values(), strict=True)))

    def _memory_table(self) -> str:
        header = ["Workload", "Engine", "Weights", "Growth", "Mapped growth", "Call's peak", "Arena + outputs"]
        rows = []
        for workload, row in self.results.items():
            for engine, result in row.items():
                if result.failure:
                    continue
                start = result.cold or result.warm
                growth = start["growth_bytes"]
                planned = start["arena_bytes"] + start["output_bytes"] if "arena_bytes" in start else None
                sizes = [start["weight_bytes"], growth.get("anonymous"), growth.get("mapped")]
                sizes += [start["call_peak_bytes"], planned]
                rows.append([workload, ENGINES[engine].title, *map(_megabytes, sizes)])
        return markdown_table(header, rows, text_columns=2)


_MEMORY_NOTE = (
    "Growth is the anonymous resident memory that compiling and the first call add, once the weights are paged in. "
    "It holds the compiler's modules, what tracing leaves behind, any arena kept between calls, and any copy of the "
    "weights; `--engines tracing` shows Dynamo's share. Mapped growth is library code. A call's peak is the further "
    "rise during a later call, so it leaves out an arena that is kept. The C compiler's processes are not counted."
)


def _geometric_mean(values: list[float | None]) -> float | None:
    """None if any is missing: a mean over the workloads that happened to work would flatter."""
    return None if None in values else math.exp(statistics.fmean(map(math.log, values)))


def _number(value: float | None, unit: str = "") -> str:
    return MISSING if value is None else f"{value:.2f}{unit}"


def _megabytes(size: int | None) -> str:
    return MISSING if size is None else f"{size / 1e6:.1f}"
