"""Has dropout draw its masks with `runtime/dropout.py`."""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.nodes import Graph
from lampwork.runtime.dropout import Bernoulli
from lampwork.support.config import Options
from lampwork.support.pytorch import aten
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import InstructionSet
from lampwork.targets.cpu.toolchain import build_library

_BERNOULLI = aten.find("bernoulli_.float")


def use_own_bernoulli(graph: Graph, target: InstructionSet, options: Options) -> None:
    draws = [node for node in graph.nodes if isinstance(node, nodes.HostCall) and node.function is _BERNOULLI]
    if draws:
        bernoulli = Bernoulli(build_library((), target.flags, options, support=c_files.find("dropout.c")).read_bytes())
        for node in draws:
            node.function = bernoulli
