"""Lets a convolution read past the edges of an image, where the image was padded with zeros for it.

convolution(pad(x, before=1, after=2), padding=0)   ->   convolution(x, padding=1), with as many outputs
"""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import compose, coordinates
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import Shape
from lampwork.schedule.rewriter import Rewriter, rewrites


@rewrites(nodes.Convolution, moves_reads=True)
def absorb_padding(node: nodes.Convolution, rewriter: Rewriter) -> None:
    image, weight = node.operands
    padded = nodes.source_of(image)
    found = _unpadded(padded) if _is_with_unit_axes(image, padded) else None
    if found and nodes.source_of(found[0]) not in rewriter.written:
        inner, margins = found
        index = _without_unit_axes(inner.shape)
        index = compose(inner.node.index, index) if isinstance(inner.node, nodes.View) else index
        node.operands = rewriter.view(nodes.source_of(inner), _five_axes(inner.shape), index), weight
        node.padding = tuple(map(sum, zip(node.padding, (0, 0, *margins)[-3:], strict=True)))


def _five_axes(shape: Shape) -> Shape:
    return (*shape[:2], *(1, 1, *shape[2:])[-3:])


def _without_unit_axes(shape: Shape) -> Shape:
    index = coordinates(_five_axes(shape))
    return (*index[:2], *index[7 - len(shape) :])


def _is_with_unit_axes(image: Value, source: Value) -> bool:
    if not 3 <= source.rank <= 5 or image.shape != _five_axes(source.shape):
        return False
    return not isinstance(image.node, nodes.View) or image.node.index == _without_unit_axes(source.shape)


def _unpadded(padded: Value) -> tuple[Value, Shape] | None:
    """What was written last, and its margin on each spatial axis, if nothing but zeros was written before."""
    if not (isinstance(last := padded.node, nodes.Scatter) and len(last.operands) == 2 and last.combine is None):
        return None
    earlier, inner = last.operands
    while isinstance(earlier.node, nodes.Scatter) and earlier.node.combine is None:
        earlier, filler = earlier.node.operands[:2]
        if not (isinstance(zero := nodes.source_of(filler).node, nodes.Constant) and repr(zero.number) == "0.0"):
            return None
    if not isinstance(earlier.node, nodes.Empty) or inner.rank != padded.rank or inner.shape[:2] != padded.shape[:2]:
        return None
    margins = tuple(at - own for at, own in zip(last.index, coordinates(inner.shape), strict=True))
    return (inner, margins[2:]) if margins[:2] == (0, 0) and all(isinstance(one, int) for one in margins) else None
