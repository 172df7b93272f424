"""`explain`, and its report as text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lampwork.dispatch.dispatcher import DISPATCHER, Dispatcher
from lampwork.dispatch.entries.interpreter import extension
from lampwork.frontend.dynamo.records import Cause
from lampwork.support.phases import format_phases
from lampwork.tools.report import remedies

if TYPE_CHECKING:
    from lampwork.tools.report.timing import KernelTimes


@dataclass(frozen=True)
class Weight:
    name: str
    format: str
    """Such as "int8", or "float"."""
    reason: str
    """Why it stayed float."""

    def __str__(self) -> str:
        return f"{self.name}: {self.format}" + (f", because {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class Report:
    """What has been compiled for one function or module, since `compile` or the last `reset`."""

    name: str
    graphs: int
    kernels: int
    fallback_ops: list[str]
    """The built-in operators that run in torch, once for each use."""
    graph_breaks: list[Cause]
    recompiles: list[Cause]
    """Each has a `reason`, and the `line` of the user's code that relied on what changed."""
    cache_misses: list[Cause]
    """Why each graph was traced rather than loaded, and why any was not stored."""
    notes: list[str]
    """Whatever else makes calls slower than they could be."""
    arena_bytes: int
    """Memory for intermediate values, in the graph that needs most."""
    source: str = field(repr=False)
    """The generated C, or Triton."""
    compile_seconds: dict[str, float] = field(default_factory=dict)
    """The time that each phase of compiling took."""
    weights: list[Weight] = field(default_factory=list)
    """With quantization, what became of each matrix and filter."""
    listings: tuple[bytes, ...] = field(default=(), repr=False)
    custom_ops: list[str] = field(default_factory=list)
    """The custom operators that torch runs, once for each use."""
    ran_eagerly: list[Cause] = field(default_factory=list)
    """The submodules, frames and parts of graphs that were left to torch."""
    share: float | None = None
    """The share of a call's time that Lampwork's kernels took, in the latest call that was timed."""
    library_ops: list[str] = field(default_factory=list)
    """On a GPU, the operators that go through torch to cuBLAS, cuDNN and the like, once for each use."""

    def save_html(self, path: str | os.PathLike[str], times: KernelTimes | None = None) -> None:
        """Writes all this and more as one file that needs no network. `times` is from `time_kernels`."""
        from lampwork.tools.report.page import render

        Path(path).write_text(render(self, times), "utf-8", errors="backslashreplace")

    def __str__(self) -> str:
        headline = f"{self.name}: {_counted(self.graphs, 'graph')}, {_counted(self.kernels, 'kernel')}"
        if self.arena_bytes:
            headline += f", {self.arena_bytes / 2**20:.2f} MiB for intermediate values"
        operators = Counter(self.fallback_ops) + Counter(f"the custom operator {name}" for name in self.custom_ops)
        sections: dict[str, Sequence[object]] = {
            "Operators left to torch": _uses(operators),
            **({"In the GPU's libraries": _uses(Counter(self.library_ops))} if self.library_ops else {}),
            **({"Ran eagerly": self.ran_eagerly} if self.ran_eagerly else {}),
            "Graph breaks": self.graph_breaks,
            "Recompiles": self.recompiles,
            **({"Cache misses": self.cache_misses} if self.cache_misses else {}),
            **({"Notes": self.notes} if self.notes else {}),
            **({"Weights": self.weights} if self.weights else {}),
        }
        times = [f"Compile time: {format_phases(self.compile_seconds)}"] if self.compile_seconds else []
        if self.share is not None:
            times.insert(0, f"Time in Lampwork's kernels: {self.share:.0%} of a call")
        return "\n".join([headline, *(_section(title, items) for title, items in sections.items()), *times])


def explain(compiled: Any) -> Report:
    """Reports on something that `compile` returned, or on the compiled parts of a module. Call it first."""
    name, dispatchers = getattr(compiled, "__name__", type(compiled).__name__), _dispatchers_of(compiled)
    if not dispatchers:
        raise TypeError(f"explain takes what lampwork.compile returned, and this {name} is not compiled")
    logs = [dispatcher.state.log for dispatcher in dispatchers]
    executables = [one for log in logs for one in log.executables]
    notes = [note for log in logs for note in log.notes]
    if not all(dispatcher.options.enabled for dispatcher in dispatchers):
        notes.append("every call runs eagerly, because the option `enabled` is false")
    elif not (executables or notes or any(log.graph_breaks for log in logs)):
        notes.append("no call has been compiled yet")
    if extension.obstacle and not extension.module and any(dispatcher.state.entries for dispatcher in dispatchers):
        notes.append(f"guards are checked in Python, which is slower, because {extension.obstacle}")
    phases = dict.fromkeys(name for log in logs for name in log.seconds)
    weights = dict.fromkeys(weight for one in executables for weight in one.weights)
    in_torch = [
        *(Cause(*one) for each in executables for one in each.obstacles),
        *(one for log in logs for one in log.eager_code),
    ]
    return Report(
        custom_ops=[operator for one in executables for operator in one.custom_ops],
        library_ops=[operator for one in executables for operator in one.library_ops],
        ran_eagerly=list(map(remedies.for_eager_code, dict.fromkeys(in_torch))),
        share=next((log.share for log in logs if log.share is not None), None),
        name=name,
        graphs=len(executables),
        kernels=sum(one.kernels for one in executables),
        fallback_ops=[operator for one in executables for operator in one.fallback_ops],
        graph_breaks=[remedies.for_break(cause) for log in logs for cause in log.graph_breaks],
        recompiles=[remedies.for_recompile(cause) for log in logs for cause in log.recompiles],
        cache_misses=[cause for log in logs for cause in log.cache_misses],
        notes=notes,
        arena_bytes=max((one.arena_bytes for one in executables), default=0),
        source="\n".join(one.source for one in executables if one.source),
        compile_seconds={name: sum(log.seconds.get(name, 0.0) for log in logs) for name in phases},
        weights=[Weight(name, format or "float", reason) for name, format, reason in weights],
        listings=tuple(listing for one in executables for listing in one.listings),
    )


def _dispatchers_of(compiled: Any) -> list[Dispatcher]:
    if isinstance(own := getattr(compiled, DISPATCHER, None), Dispatcher):
        return [own, *own.parts.values()]
    if not isinstance(compiled, nn.Module):
        return []
    parts = (compiled.forward, *compiled.children())
    return list(dict.fromkeys(dispatcher for part in parts for dispatcher in _dispatchers_of(part)))


def _uses(operators: Counter[str]) -> list[str]:
    return [f"{name} ({_counted(count, 'use')})" for name, count in operators.most_common()]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _section(title: str, items: Sequence[object]) -> str:
    texts = (f"{one}\n    {one.remedy}" if isinstance(one, Cause) and one.remedy else str(one) for one in items)
    return "\n  ".join([f"{title}:", *texts]) if items else f"{title}: none"
