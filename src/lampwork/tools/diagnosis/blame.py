"""Which stage of our own backends makes a result wrong. Each suspect is left out, or the IR interpreted after it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

from lampwork.compiler import Lowered, Scheduled
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.ir import nodes
from lampwork.ir.interpreter import interpret
from lampwork.runtime.executable import Run
from lampwork.schedule.scheduling import Schedule
from lampwork.support.config import Options
from lampwork.targets.base import Target
from lampwork.targets.cpu.target import CpuTarget


def blame(differs: Callable[[NativeBackend], bool], target: Target, options: Options) -> str:
    """`differs` says whether the result is still wrong under a backend."""
    names = ["lowering"]

    def interpreted(lowered: Lowered) -> Run:
        rewrites = list(itertools.islice(lowered.rewrites(target), count))
        names[:] = (name for name, _ in rewrites)
        return lambda *arguments: interpret(rewrites[-1][1], arguments, target.abilities.device)

    def unfused(lowered: Lowered) -> Run:
        """Stores every value that is computed, so that each has a kernel of its own."""
        *_, (_, graph) = lowered.rewrites(target)
        for node in graph.nodes:
            is_computed = isinstance(node, nodes.Elementwise | nodes.Reduce | nodes.Matmul | nodes.Convolution)
            if is_computed and node.result not in graph.constants:
                node.result.pinned = node.result.strides
        return Scheduled(Schedule.of(graph, target.costs), target).build().program

    count = 0
    while len(names) >= count:
        count += 1
        if differs(NativeBackend(options, interpreted, target)):
            return names[-1]
    name = target.instruction_set.name if isinstance(target, CpuTarget) else "baseline"
    if name != "baseline" and not differs(NativeBackend(dataclasses.replace(options, cpu_target="baseline"))):
        return f"the code for {name}"
    return "code generation" if differs(NativeBackend(options, unfused, target)) else "fusion"
