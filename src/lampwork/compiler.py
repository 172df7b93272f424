"""The compiler's stages. Each is a value that can be kept, printed and taken further, and none changes the one before.

    FX graph --trace--> Traced --lower--> Lowered --schedule--> Scheduled --build--> Built

`compile` runs them all. `export` stops at `Scheduled` and writes C for several CPUs, and `bisect` interprets the IR.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import fx

from lampwork.frontend.aten.expansion import expand
from lampwork.ir.aten_calls import Expansion
from lampwork.ir.nodes import Dequantize, Graph
from lampwork.ir.printer import format_graph
from lampwork.ir.verifier import verify
from lampwork.lowering.graphs import Fallback, lower
from lampwork.lowering.table import TABLE
from lampwork.runtime.executable import Run
from lampwork.schedule.passes.freezing import Freezing
from lampwork.schedule.passes.quantization import use_quantized_weights, weight_quantization
from lampwork.schedule.passes.simplify import remove_dead_nodes
from lampwork.schedule.scheduling import Schedule
from lampwork.targets.base import Built, Target


def trace(graph: fx.GraphModule, compile_branch: Callable[[fx.GraphModule], Run]) -> Traced:
    """The body of a `cond` or a loop is a program of its own, which `compile_branch` makes."""
    return Traced(expand(graph, TABLE, compile_branch))


@dataclass(frozen=True)
class Traced:
    """ATen calls, in program order."""

    expansion: Expansion

    def lower(self, target: Target, freezing: Freezing | None = None, *, inputs_overlap: bool = False) -> Lowered:
        return Lowered(*lower(self.expansion, target.abilities, inputs_overlap), freezing)


@dataclass(frozen=True)
class Lowered:
    """The IR, before any pass."""

    graph: Graph
    fallbacks: list[Fallback]
    written: set[int]
    """The positions of the arguments that it writes to."""
    freezing: Freezing | None

    def __str__(self) -> str:
        return format_graph(self.graph)

    def rewrites(self, target: Target) -> Iterator[tuple[str, Graph]]:
        """Runs the passes on a copy of the graph, and yields it after each with that one's name."""
        passes = [*target.first_passes]
        if self.freezing and self.freezing.quantize:
            passes.append(weight_quantization(self.freezing))
        if len(passes) > len(target.first_passes) or any(isinstance(node, Dequantize) for node in self.graph.nodes):
            passes += use_quantized_weights, remove_dead_nodes
        passes += target.passes
        if self.freezing:
            passes += self.freezing.find_constants, *target.frozen_passes, remove_dead_nodes
        yield "lowering", (graph := self.graph.copy())
        for one in passes:
            one(graph)
            yield one.__name__, graph

    def schedule(self, target: Target) -> Scheduled:
        for name, graph in self.rewrites(target):
            verify(graph, name)
        return Scheduled(Schedule.of(graph, target.costs), target)


@dataclass(frozen=True)
class Scheduled:
    """The IR after the passes, fused into kernels."""

    schedule: Schedule
    target: Target

    def __str__(self) -> str:
        return format_graph(self.schedule.graph)

    def build(self) -> Built:
        return self.target.build(self.schedule)
