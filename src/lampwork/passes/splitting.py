"""Cuts a long reduction with few results in two, so that threads can share the first part.

sum(x[4096, 100])   ->   sum(sum(x[64, 64, 100], over the last two))
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import coordinates
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import estimate

FEWEST_ROWS_TO_SHARE, SMALL_ENOUGH_FOR_ONE_THREAD = 8, 1 << 16
_MOST_PARTS = 64


def split_reductions(graph: Graph) -> None:
    ordered: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, nodes.Reduce) and _is_long(node):
            ordered += _take_partial_results(node)
        ordered.append(node)
    graph.nodes = ordered


def _is_long(node: nodes.Reduce) -> bool:
    rows, elements = estimate(node.result.elements), estimate(node.operands[0].elements)
    has_no_position = node.reduction not in ("argmax", "argmin")
    return has_no_position and rows < FEWEST_ROWS_TO_SHARE and elements > SMALL_ENOUGH_FOR_ONE_THREAD


def _take_partial_results(node: nodes.Reduce) -> list[Node]:
    (operand,), kept = node.operands, node.result.shape
    counts = [
        (parts, -dimension)
        for dimension, size in enumerate(operand.shape)
        for parts in range(2, _MOST_PARTS + 1)
        if dimension >= len(kept) and isinstance(size, int) and size % parts == 0
    ]
    if not counts:
        return []
    # An outer axis leaves the inner loops long, so it is taken if it gives enough parts.
    parts, dimension = max(counts, key=lambda choice: (min(choice[0], FEWEST_ROWS_TO_SHARE), choice[1], choice[0]))
    dimension, reduced = -dimension, list(operand.shape[len(kept) :])
    length = reduced[dimension - len(kept)] = operand.shape[dimension] // parts

    cut = Value(operand.dtype, (*kept, parts, *reduced))
    index = list(coordinates(cut.shape))
    part = index.pop(len(kept))
    index[dimension] += part * length
    cut.node = nodes.View(tuple(index), operands=(operand,), results=(cut,), origin=node.origin)

    is_sum = node.reduction in ("sum", "sum_of_squares")
    partial = Value(torch.float64 if is_sum and operand.dtype == torch.float32 else operand.dtype, (*kept, parts))
    partial.node = nodes.Reduce(node.reduction, operands=(cut,), results=(partial,), origin=node.origin)
    node.operands, node.reduction = (partial,), "sum" if is_sum else node.reduction
    return [cut.node, partial.node]
