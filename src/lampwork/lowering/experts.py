"""The grouped matmul of a mixture of experts: a loop over the experts that have rows, so only theirs are read."""

from __future__ import annotations

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.sizes import estimate, maximum
from lampwork.lowering.gathers import true_places
from lampwork.lowering.linear import matmul
from lampwork.lowering.movement import place
from lampwork.lowering.table import Declined, lowers, lowers_if_defined


@lowers_if_defined("transformers::grouped_mm_fallback")
def grouped_matmul(b: Builder, out: Ref, x: Array, weights: Array, ends: Array) -> Array:
    """`x` has each expert's rows in turn, and `ends` says where those end. Any later rows give zeros."""
    if (x.rank, weights.rank, ends.rank) != (2, 3, 1) or x.dtype != weights.dtype:
        raise Declined
    (all_rows, depth), (experts, _, columns) = x.shape, weights.shape
    weights, ends = b.broadcast(weights, (experts, depth, columns)), b.broadcast(ends, (experts,)).to(torch.int64)
    before = b.view(ends, ends.shape, lambda expert: (maximum(expert - 1, 0),))
    starts = b.iota(ends.shape, lambda expert: expert).eq(0).select(0, before)
    b.check((starts <= ends) & (ends <= all_rows), RuntimeError, "the offsets of a grouped matmul are out of order")

    (used,) = true_places(starts < ends, hint=estimate(experts))
    bounds = [b.gather(one, used.shape, [(used, experts)], lambda _, at: (at,)) for one in (starts, ends - starts)]
    carried, usual_rows = [b.full(0, out.dtype, out.shape)], -(-estimate(all_rows) // max(estimate(experts), 1))
    with b.loop(used.shape[0], carried) as step:
        scalars = [b.view(one, (), lambda: (step,)) for one in (used, *bounds)]
        expert, start, rows = (b.count(*pair) for pair in zip(scalars, (0, 0, usual_rows), strict=True))
        weight = b.view(weights, (depth, columns), lambda *at: (expert, *at))
        carried[0] = place(carried[0], matmul(b.narrow(x, 0, start, rows), weight).to(out.dtype), (start, 0))
    return carried[0]


@lowers("_grouped_mm")
def torchs_grouped_matmul(
    b: Builder, out: Ref, x: Array, weights: Array, ends: Array | None, bias: Array | None, _: torch.dtype | None
) -> Array:
    if bias is not None:
        raise Declined
    return matmul(x, weights) if ends is None else grouped_matmul(b, out, x, weights, ends)
