"""Copies a convolution's operands so that their channels are last, where it could not otherwise load vectors."""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import product
from lampwork.ir.views import strides_in_place
from lampwork.schedule.rewriter import Rewriter, rewrites

_VECTOR = 8


@rewrites(nodes.Convolution)
def copy_with_channels_last(node: nodes.Convolution, rewriter: Rewriter) -> None:
    def with_channels_last(operand: Value) -> Value:
        if strides_in_place(operand)[1] == 1:
            return operand
        copy = rewriter.copy(operand)
        copy.innermost = 1
        return copy

    _, channels, *window = node.operands[1].shape
    is_matmul = product(window) == product(node.stride) == 1
    if isinstance(channels, int) and channels % _VECTOR == 0 and not is_matmul:
        node.operands = tuple(map(with_channels_last, node.operands))
