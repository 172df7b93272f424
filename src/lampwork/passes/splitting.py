"""Cuts a long reduction in two, so that threads can share the first part, or so that it reads memory in order.

sum(x[4096, 100])   ->   sum(sum(x[64, 64, 100], over the last two))
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import coordinates
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import estimate
from lampwork.passes.tuned import strides_in_place

FEWEST_ROWS_TO_SHARE, SMALL_ENOUGH_FOR_ONE_THREAD = 8, 1 << 16
_MOST_PARTS = 64
_CACHED_ELEMENTS = 1 << 18
_FEWEST_COLUMNS, _FEWEST_STEPS_DOWN_COLUMNS = 32, 256
_BAND_HEIGHTS = range(32, 7, -1)
"""Each row of a band is a stream, and the hardware prefetches only so many."""


def split_reductions(graph: Graph) -> None:
    ordered: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, nodes.Reduce) and node.reduction not in ("argmax", "argmin"):
            ordered += _share_among_threads(node) or _take_in_bands(node)
        ordered.append(node)
    graph.nodes = ordered


def _share_among_threads(node: nodes.Reduce) -> list[Node]:
    (operand,), kept = node.operands, node.result.rank
    if estimate(node.result.elements) >= FEWEST_ROWS_TO_SHARE:
        return []
    counts = [
        (parts, -dimension)
        for dimension, size in enumerate(operand.shape)
        for parts in range(2, _MOST_PARTS + 1)
        if dimension >= kept and isinstance(size, int) and size % parts == 0
    ]
    if not counts or estimate(operand.elements) <= SMALL_ENOUGH_FOR_ONE_THREAD:
        return []
    # An outer axis leaves the inner loops long, so it is taken if it gives enough parts.
    parts, dimension = max(counts, key=lambda choice: (min(choice[0], FEWEST_ROWS_TO_SHARE), choice[1], choice[0]))
    is_sum = node.reduction in ("sum", "sum_of_squares")
    partial_dtype = torch.float64 if is_sum and operand.dtype == torch.float32 else operand.dtype
    return _take_partial_results(node, -dimension, parts, partial_dtype)


def _take_in_bands(node: nodes.Reduce) -> list[Node]:
    """Going down the columns of a large matrix would use one cache line of each row, and come back for the next."""
    (operand,), kept = node.operands, node.result.rank
    if not 0 < kept < operand.rank or operand.dtype != torch.float32 or node.result.dtype != torch.float32:
        return []
    elements, results = estimate(operand.elements), estimate(node.result.elements)
    is_wide = estimate(operand.shape[kept - 1]) >= _FEWEST_COLUMNS and strides_in_place(operand)[kept - 1] == 1
    if not is_wide or elements <= _CACHED_ELEMENTS or elements < results * _FEWEST_STEPS_DOWN_COLUMNS:
        return []
    rows = operand.shape[kept]
    steps_in_a_row = elements // results // estimate(rows)
    heights = (max(height // steps_in_a_row, 1) for height in _BAND_HEIGHTS)
    if not isinstance(rows, int) or (height := next((one for one in heights if rows % one == 0), rows)) == rows:
        return []
    added = _take_partial_results(node, kept, rows // height, operand.dtype)
    added[-1].result.innermost = kept - 1
    return added


def _take_partial_results(node: nodes.Reduce, dimension: int, parts: int, dtype: torch.dtype) -> list[Node]:
    (operand,), kept = node.operands, node.result.shape
    reduced = list(operand.shape[len(kept) :])
    length = reduced[dimension - len(kept)] = operand.shape[dimension] // parts

    cut = Value(operand.dtype, (*kept, parts, *reduced))
    index = list(coordinates(cut.shape))
    part = index.pop(len(kept))
    index[dimension] += part * length
    cut.node = nodes.View(tuple(index), operands=(operand,), results=(cut,), origin=node.origin)

    partial = Value(dtype, (*kept, parts))
    partial.node = nodes.Reduce(node.reduction, operands=(cut,), results=(partial,), origin=node.origin)
    node.operands, node.reduction = (partial,), "sum" if node.reduction == "sum_of_squares" else node.reduction
    return [cut.node, partial.node]
