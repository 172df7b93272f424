"""A linear layer, its cross-entropy and their gradients, some rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.sizes import Size, estimate, minimum
from lampwork.ir.training_operators import LOGITS_AT_ONCE
from lampwork.lowering.gathers import checked, take_along
from lampwork.lowering.linear import matmul
from lampwork.lowering.movement import place
from lampwork.lowering.reductions import fold
from lampwork.lowering.table import lowers

_ROWS_TO_REPAY_THE_WEIGHT = 128


@lowers("lampwork::linear_cross_entropy")
def linear_cross_entropy(
    b: Builder, out: Sequence[Ref], x: Array, weight: Array, bias: Array | None, target: Array, *options: Any
) -> list[Array]:
    ignored, (to_input, to_weight, to_bias) = options
    rows, classes = x.shape[0], weight.shape[0]
    step = _ROWS_TO_REPAY_THE_WEIGHT * max(LOGITS_AT_ONCE // estimate(classes) // _ROWS_TO_REPAY_THE_WEIGHT, 1)
    counts = (target := b.reshape(target, (rows, 1))).ne(ignored)
    target, _ = checked(counts.select(target, 0), classes, IndexError, "Target is out of bounds.")

    results = [b.empty(one.dtype, one.shape) for one in out[:2]] + [b.full(0, one.dtype, one.shape) for one in out[2:]]
    with b.loop((rows + step - 1) // step, results) as number:
        first = number * step
        count: Size = step if rows % step == 0 else minimum(step, rows - first)
        some, chosen, counted = (b.narrow(one, 0, first, count) for one in (x, target, counts))
        logits = matmul(some, b.transpose(weight))
        logits = (logits if bias is None else logits + bias.widen()).to(x.dtype).widen()
        largest = fold("maximum", logits, 1)
        powers = (logits - largest).apply("exp")
        total = fold("sum", powers, 1)
        losses = counted.select(total.apply("log") - (take_along(logits, 1, chosen) - largest), 0)
        # The target's own slope is mended afterwards, which spares comparing each column's number with it.
        slopes = b.copy(powers * (counted.to(torch.float32) / total))
        ones = -counted.to(torch.float32)
        slopes = b.scatter(slopes, ones, lambda row, _, column: (row, column), [(chosen, classes)], "add").to(x.dtype)

        results[0] = place(results[0], b.reshape(losses, (count,)), (first,))
        if to_input:
            results[1] = place(results[1], matmul(slopes, weight), (first, 0))
        if to_weight:
            results[2] = b.scatter(results[2], matmul(b.transpose(slopes), some), lambda *at: at, combine="add")
        if to_bias:
            results[3] = b.scatter(results[3], b.reduce("sum", slopes.widen(), [0]), lambda *at: at, combine="add")
    return results
