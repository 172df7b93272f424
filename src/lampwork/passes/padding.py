"""Lets a convolution read past the edges of an image, where the image was padded with zeros for it.

convolution(pad(x, before=1, after=2), padding=0)   ->   convolution(x, padding=1), with as many outputs
"""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import compose, coordinates
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import Shape


def absorb_padding(graph: Graph) -> None:
    written = {old for node in graph.nodes for old, _ in node.overwrites}
    ordered: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, nodes.Convolution) and not graph.inputs_overlap:
            image, weight = node.operands
            padded = nodes.source_of(image)
            found = _unpadded(padded) if _is_with_unit_axes(image, padded) else None
            if found and nodes.source_of(found[0]) not in written:
                inner, margins = found
                ordered.append(_with_unit_axes(inner, node))
                node.operands = ordered[-1].result, weight
                node.padding = tuple(map(sum, zip(node.padding, (0, 0, *margins)[-3:], strict=True)))
        ordered.append(node)
    graph.nodes = ordered


def _five_axes(shape: Shape) -> Shape:
    return (*shape[:2], *(1, 1, *shape[2:])[-3:])


def _without_unit_axes(shape: Shape) -> Shape:
    index = coordinates(_five_axes(shape))
    return (*index[:2], *index[7 - len(shape) :])


def _is_with_unit_axes(image: Value, source: Value) -> bool:
    if not 3 <= source.rank <= 5 or image.shape != _five_axes(source.shape):
        return False
    return not isinstance(image.node, nodes.View) or image.node.index == _without_unit_axes(source.shape)


def _with_unit_axes(value: Value, user: Node) -> Node:
    view = Value(value.dtype, _five_axes(value.shape))
    index = _without_unit_axes(value.shape)
    if isinstance(value.node, nodes.View):
        index = compose(value.node.index, index)
    view.node = nodes.View(index, operands=(nodes.source_of(value),), results=(view,), origin=user.origin)
    return view.node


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
