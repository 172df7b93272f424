"""`explain`, and its report as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lampwork.compat.tracing import Cause
from lampwork.driver.dispatcher import DISPATCHER, Dispatcher
from lampwork.driver.walk import helper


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
    notes: list[str]
    """Whatever else makes calls slower than they could be."""
    arena_bytes: int
    """Memory for intermediate values, in the graph that needs most."""
    source: str = field(repr=False)
    """The generated C."""

    def __str__(self) -> str:
        headline = f"{self.name}: {_counted(self.graphs, 'graph')}, {_counted(self.kernels, 'kernel')}"
        if self.arena_bytes:
            headline += f", {self.arena_bytes / 2**20:.2f} MiB for intermediate values"
        uses = [f"{name} ({_counted(count, 'use')})" for name, count in Counter(self.fallback_ops).most_common()]
        sections: dict[str, Sequence[object]] = {
            "Operators left to torch": uses,
            "Graph breaks": self.graph_breaks,
            "Recompiles": self.recompiles,
            **({"Notes": self.notes} if self.notes else {}),
        }
        return "\n".join([headline, *(_section(title, items) for title, items in sections.items())])


def explain(compiled: Any) -> Report:
    """Reports on something that `compile` returned. Graphs are made by calls, so call it first."""
    dispatcher = getattr(compiled, DISPATCHER, None)
    if not isinstance(dispatcher, Dispatcher):
        name = getattr(compiled, "__name__", type(compiled).__name__)
        raise TypeError(f"explain takes what lampwork.compile returned, and this {name} is not compiled")
    ledger = dispatcher.memory.ledger
    notes = list(ledger.notes)
    if not dispatcher.options.enabled:
        notes.append("every call runs eagerly, because the option `enabled` is false")
    if helper.obstacle and dispatcher.memory.routines:
        notes.append(f"guards are checked in Python, which is slower, because {helper.obstacle}")
    return Report(
        name=dispatcher.name,
        graphs=len(ledger.executables),
        kernels=sum(one.kernels for one in ledger.executables),
        fallback_ops=[name for one in ledger.executables for name in one.fallback_ops],
        graph_breaks=list(ledger.graph_breaks),
        recompiles=list(ledger.recompiles),
        notes=notes,
        arena_bytes=max((one.arena_bytes for one in ledger.executables), default=0),
        source="\n".join(one.source for one in ledger.executables if one.source),
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _section(title: str, items: Sequence[object]) -> str:
    return "\n  ".join([f"{title}:", *map(str, items)]) if items else f"{title}: none"
