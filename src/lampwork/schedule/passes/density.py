"""Gives a hand-written kernel a dense copy of an operand that is laid out another way.

y: strides [1, 4] = exp(x); sort(y)   ->   y: strides [1, 4] = exp(x); z = copy(y); sort(z)
"""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import dense_strides
from lampwork.ir.nodes import Node
from lampwork.ir.sizes import estimate, product
from lampwork.ir.views import strides_in_place
from lampwork.schedule.rewriter import Rewriter, rewrites

_READS_WORTH_A_COPY = 10


@rewrites(Node)
def copy_dense_operands(node: Node, rewriter: Rewriter) -> None:
    wanted = [operand for operand in node.reads_densely if operand.strides != dense_strides(operand.shape)]
    if isinstance(node, nodes.Convolution) and _gathers_pixels_repeatedly(node):
        wanted.append(node.operands[0])
    for operand in wanted:
        copy = rewriter.copy(operand)
        node.operands = tuple(copy if other is operand else other for other in node.operands)


def _gathers_pixels_repeatedly(node: nodes.Convolution) -> bool:
    """Patches are packed from rows of the image, once for each window that they are in. Depthwise has no patches."""
    image, weight = node.operands
    if weight.shape[1] == 1 or image.shape[-1] == 1 or strides_in_place(image)[-1] == 1:
        return False
    return estimate(product(weight.shape[2:])) >= _READS_WORTH_A_COPY * estimate(product(node.stride))
