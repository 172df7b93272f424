"""Cuts a long reduction with few results in two, so that the first part fills the GPU.

sum(x[1000000])   ->   sum(sum(x[245, 4096] with zeros past its end, over the last))
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import coordinates, unflatten
from lampwork.ir.nodes import COMBINERS
from lampwork.ir.sizes import estimate, minimum, product
from lampwork.ir.views import strides_in_place
from lampwork.schedule.rewriter import Rewriter, rewrites
from lampwork.targets.triton.emitter import operations
from lampwork.targets.triton.tiles import ceiling, power_of_two

_PROGRAMS_WANTED = 512
_COLUMNS_OF_A_PROGRAM = 32
_ELEMENTS_OF_A_PART = 8192
_FEWEST_PARTS = 8


@rewrites(nodes.Reduce)
def split_reductions(node: nodes.Reduce, rewriter: Rewriter) -> None:
    (operand,), kept = node.operands, node.result.shape
    reduced, length = operand.shape[len(kept) :], product(operand.shape[len(kept) :])
    is_down_columns = bool(kept) and strides_in_place(operand)[len(kept) - 1] == 1
    width = max(min(estimate(kept[-1]), _COLUMNS_OF_A_PROGRAM), 1) if is_down_columns else 1
    programs = max(estimate(node.result.elements) // width, 1)
    parts = power_of_two(min(_PROGRAMS_WANTED // programs, estimate(length) * width // _ELEMENTS_OF_A_PART))
    if parts < _FEWEST_PARTS or node.reduction in ("argmax", "argmin"):
        return
    each = ceiling(length, parts)
    *outer, part, step = coordinates(shape := (*kept, parts, each))
    place, is_even = part * each + step, each * parts == length
    cut = rewriter.view(operand, shape, (*outer, *unflatten(place if is_even else minimum(place, length - 1), reduced)))
    if not is_even:
        neutral = operations.identity(COMBINERS[node.reduction], operand.dtype)
        bounds = (
            rewriter.add(nodes.Iota(place), (), torch.int64, shape),
            rewriter.add(nodes.Iota(length), (), torch.int64, ()),
        )
        is_inside = rewriter.add(nodes.Elementwise("lt"), bounds, torch.bool, shape)
        filler = rewriter.add(nodes.Constant(neutral), (), operand.dtype, ())
        cut = rewriter.add(nodes.Elementwise("select"), (is_inside, cut, filler), operand.dtype, shape)
    dtype = node.result.dtype if node.is_wide else operand.dtype
    partial = rewriter.add(nodes.Reduce(node.reduction, node.is_wide), [cut], dtype, (*kept, parts))
    partial.innermost = len(kept) - 1 if is_down_columns else None
    node.operands, node.reduction = (partial,), "sum" if node.reduction == "sum_of_squares" else node.reduction
