"""Cuts a long reduction in two, so that threads can share the first part, or so that it reads memory in order.

sum(x[4096, 100])   ->   sum(sum(x[64, 64, 100], over the last two))
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import coordinates
from lampwork.ir.sizes import estimate
from lampwork.ir.views import strides_in_place
from lampwork.schedule.rewriter import Rewriter, rewrites
from lampwork.targets.cpu.costs import COSTS

_MOST_PARTS = 64
_CACHED_ELEMENTS = 1 << 18
_FEWEST_COLUMNS, _FEWEST_STEPS_DOWN_COLUMNS = 32, 256
_BAND_HEIGHTS = range(32, 7, -1)
"""Each row of a band is a stream, and the hardware prefetches only so many."""


class _Split(NamedTuple):
    dimension: int
    parts: int
    dtype: torch.dtype
    """That of the partial results, which have their `innermost` dimension laid out last."""
    innermost: int | None = None


@rewrites(nodes.Reduce)
def split_reductions(node: nodes.Reduce, rewriter: Rewriter) -> None:
    if node.reduction in ("argmax", "argmin") or not (split := _share_among_threads(node) or _take_in_bands(node)):
        return
    (operand,), kept = node.operands, node.result.shape
    reduced = list(operand.shape[len(kept) :])
    length = reduced[split.dimension - len(kept)] = operand.shape[split.dimension] // split.parts
    index = list(coordinates(shape := (*kept, split.parts, *reduced)))
    part = index.pop(len(kept))
    index[split.dimension] += part * length
    cut = rewriter.view(operand, shape, tuple(index))
    partial = rewriter.add(nodes.Reduce(node.reduction), [cut], split.dtype, (*kept, split.parts))
    partial.innermost = split.innermost
    node.operands, node.reduction = (partial,), "sum" if node.reduction == "sum_of_squares" else node.reduction


def _share_among_threads(node: nodes.Reduce) -> _Split | None:
    (operand,), kept = node.operands, node.result.rank
    if estimate(node.result.elements) >= COSTS.fewest_rows_to_share:
        return None
    counts = [
        (parts, -dimension)
        for dimension, size in enumerate(operand.shape)
        for parts in range(2, _MOST_PARTS + 1)
        if dimension >= kept and isinstance(size, int) and size % parts == 0
    ]
    if not counts or estimate(operand.elements) <= COSTS.most_work_for_one_thread:
        return None
    # An outer axis leaves the inner loops long, so it is taken if it gives enough parts.
    parts, dimension = max(
        counts, key=lambda choice: (min(choice[0], COSTS.fewest_rows_to_share), choice[1], choice[0])
    )
    is_sum = node.reduction in ("sum", "sum_of_squares")
    partial_dtype = torch.float64 if is_sum and operand.dtype == torch.float32 else operand.dtype
    return _Split(-dimension, parts, partial_dtype)


def _take_in_bands(node: nodes.Reduce) -> _Split | None:
    """Going down the columns of a large matrix would use one cache line of each row, and come back for the next."""
    (operand,), kept = node.operands, node.result.rank
    if not 0 < kept < operand.rank or operand.dtype != torch.float32 or node.result.dtype != torch.float32:
        return None
    elements, results = estimate(operand.elements), estimate(node.result.elements)
    is_wide = estimate(operand.shape[kept - 1]) >= _FEWEST_COLUMNS and strides_in_place(operand)[kept - 1] == 1
    if not is_wide or elements <= _CACHED_ELEMENTS or elements < results * _FEWEST_STEPS_DOWN_COLUMNS:
        return None
    rows = operand.shape[kept]
    steps_in_a_row = elements // results // estimate(rows)
    heights = (max(height // steps_in_a_row, 1) for height in _BAND_HEIGHTS)
    if not isinstance(rows, int) or (height := next((one for one in heights if rows % one == 0), rows)) == rows:
        return None
    return _Split(kept, rows // height, operand.dtype, innermost=kept - 1)
