"""Which stage of the native backend makes a result wrong. Each suspect is left out, or the IR interpreted after it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

from lampwork.backends.base import Run
from lampwork.backends.native.compiler import Compiler
from lampwork.codegen.targets import choose_target
from lampwork.config import Options
from lampwork.ir import nodes
from lampwork.ir.interpreter import interpret
from lampwork.ops.lowering import Lowered
from lampwork.passes import pipeline
from lampwork.passes.freezing import Freezing
from lampwork.passes.fusion import fuse
from lampwork.passes.planning import Plan, plan


def blame(differs: Callable[[Compiler], bool], options: Options) -> str:
    """`differs` says whether the result is still wrong under a compiler."""
    for count in itertools.count(1):
        interpreting = _Interpreting(options, count)
        if differs(interpreting):
            return interpreting.last
        if interpreting.is_complete:
            break
    target = choose_target(options.cpu_target).name
    if target != "baseline" and not differs(Compiler(dataclasses.replace(options, cpu_target="baseline"))):
        return f"the code for {target}"
    return "code generation" if differs(_Unfused(options)) else "fusion"


class _Interpreting(Compiler):
    """Interprets the IR as it is after some steps of the pipeline."""

    def __init__(self, options: Options, count: int) -> None:
        super().__init__(options)
        self.count, self.last, self.is_complete = count, "lowering", True

    def build(self, lowered: Lowered, freezing: Freezing | None = None) -> Run:
        steps = list(itertools.islice(pipeline.rewrite(lowered.graph, freezing), self.count))
        self.last, self.is_complete = steps[-1], len(steps) < self.count
        return lambda *arguments: interpret(lowered.graph, arguments)


class _Unfused(Compiler):
    """Stores every value that is computed, so that each has a kernel of its own."""

    @staticmethod
    def optimise(graph: nodes.Graph, freezing: Freezing | None = None) -> Plan:
        list(pipeline.rewrite(graph, freezing))
        for node in graph.nodes:
            is_computed = isinstance(node, nodes.Elementwise | nodes.Reduce | nodes.Matmul | nodes.Convolution)
            if is_computed and node.result not in graph.constants:
                node.result.pinned = node.result.strides
        return plan(graph, fuse(graph))
