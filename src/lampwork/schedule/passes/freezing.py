"""With frozen weights: finds the values that no call changes, so that a program can work them out once.

s = rsqrt(variance); y = matmul(x, w) * s   ->   once: s, and p = pack(w); each call: matmul(x, p) * s
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lampwork.ir import nodes
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.printer import attributes
from lampwork.ir.sizes import Expr, estimate, symbols_of
from lampwork.schedule.weight_formats import Choice
from lampwork.support.trees import leaves

_FREE = (nodes.Input, nodes.Constant, nodes.Iota, nodes.View)
_FOLDED = (
    *(nodes.Constant, nodes.Iota, nodes.Empty, nodes.View, nodes.Gather, nodes.Scatter, nodes.Elementwise),
    *(nodes.Reduce, nodes.Scan, nodes.Matmul, nodes.Convolution, nodes.Pack, nodes.Quantize),
)
_SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class Freezing:
    weights: frozenset[int]
    """The positions of the arguments that are constants."""
    quantize: str | None = None
    choices: Mapping[int, Choice] = field(default_factory=dict)
    """What is settled already for some weights, by position."""
    scalings: Mapping[Tensor, int] = field(default_factory=dict)
    """The position among the arguments of each scaling that those have."""

    def find_constants(self, graph: Graph) -> None:
        graph.constants = _constants(graph, self.weights)


def _constants(graph: Graph, weights: frozenset[int]) -> set[Value]:
    """A value that is overwritten is a constant only if every version of it is."""
    owners, varying = nodes.memory_owners(graph), set[Value]()
    varying.update(owner for owner in owners.values() if isinstance(owner.node, nodes.Input))
    varying.update(
        one for node, loops in nodes.enclosing_loops(graph).items() if loops and _may_fail(node) for one in node.results
    )
    while True:
        constants: set[Value] = set()
        for node in graph.nodes:
            if _is_constant(node, weights, constants) and node.result not in varying:
                constants.add(node.result)
        if not (spoiled := {owner for value, owner in owners.items() if owner in constants and value not in constants}):
            return constants
        varying |= spoiled


def _may_fail(node: Node) -> bool:
    """A loop may take no step, so its checks must stay in it, with the reads and writes that they protect."""
    return isinstance(node, nodes.Gather | nodes.Scatter) or any(one.dtype == torch.bool for one in node.results)


def _is_constant(node: Node, weights: frozenset[int], constants: set[Value]) -> bool:
    if isinstance(node, nodes.Input):
        is_fixed = node.position in weights
    else:
        is_fixed = isinstance(node, _FOLDED) and node.result.pinned is None and constants.issuperset(node.operands)
    if not is_fixed:
        return False
    details = leaves([node.result.shape, *(detail for _, detail in attributes(node))])
    return not symbols_of(*(size for size in details if isinstance(size, Expr)))


def worth_keeping(graph: Graph) -> set[Value]:
    """The constants that calls should read, rather than compute from others."""
    wanted, kept = set[Value](), set[Value]()
    for node in reversed(graph.nodes):
        if not graph.is_constant(node):
            wanted.update(graph.constants.intersection(node.operands))
        elif node.results and node.result in wanted:
            if isinstance(node, _FREE) or node.result.rank == 0 or _swells(node):
                wanted.update(node.operands)
            else:
                kept.add(node.result)
    return kept


def _swells(node: Node) -> bool:
    """Whether it is cheap, and would be more to read than its operands are."""
    sources = sum(estimate(nodes.source_of(operand).bytes) for operand in node.operands)
    return isinstance(node, nodes.Elementwise) and estimate(node.result.bytes) > max(sources, _SMALL_BYTES)
