"""Chooses which way round to copy a matmul's factor, where it is no matter of strides and has to be copied.

matmul(a, view(x))   ->   matmul(a, transpose(view'(x))), if x runs along the view's rows rather than its columns
"""

from __future__ import annotations

from itertools import pairwise

from lampwork.ir import nodes
from lampwork.ir.indexing import Index, compose, coordinates
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import dot, estimate
from lampwork.passes.tuned import can_read_through

_STEPS_TRIED = 16


def orient_factors(graph: Graph) -> None:
    factors = {operand for node in graph.nodes if isinstance(node, nodes.Matmul) for operand in node.operands}
    ordered: list[Node] = []
    for node in graph.nodes:
        is_copied = isinstance(node, nodes.View) and node.result in factors and not can_read_through(node.result)
        if is_copied and isinstance(node, nodes.View) and _neighbours(node, 2) > _neighbours(node, 3):
            copy = Value(node.result.dtype, _swapped(node.result.shape))
            index = compose(node.index, _swapped(coordinates(copy.shape)))
            copy.node = nodes.View(index, operands=node.operands, results=(copy,), origin=node.origin)
            node.operands, node.index = (copy,), _swapped(coordinates(node.result.shape))
            ordered.append(copy.node)
        ordered.append(node)
    graph.nodes = ordered


def _swapped(index: Index) -> Index:
    return (*index[:2], index[3], index[2])


def _neighbours(view: nodes.View, dimension: int) -> int:
    """How many of the first steps along a dimension lead to the next element of the source, or the one after."""
    steps = range(min(_STEPS_TRIED, estimate(view.result.shape[dimension])))
    indices = (compose(view.index, tuple(step * (d == dimension) for d in range(4))) for step in steps)
    addresses = [estimate(dot(index, view.operands[0].strides)) for index in indices]
    return sum(after - before in (1, 2) for before, after in pairwise(addresses))
