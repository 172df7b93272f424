"""Whether a kernel can read a view straight from its source, by strides alone."""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import as_strides, axes
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import Shape, Size, dot


def can_read_through(view: Value) -> bool:
    """Whether a view is a matter of strides, with neighbours in memory along some axis."""
    layout = layout_of_view(view)
    return layout is not None and (1 in layout[0] or not any(stride != 0 for stride in layout[0][-2:]))


def strides_in_place(operand: Value) -> Shape:
    """The strides that a kernel would read an operand by."""
    layout = layout_of_view(operand) if isinstance(operand.node, nodes.View) and can_read_through(operand) else None
    return layout[0] if layout else operand.strides


def layout_of_view(view: Value) -> tuple[Shape, Size] | None:
    assert isinstance(view.node, nodes.View)
    return as_strides(dot(view.node.index, view.node.operands[0].strides), axes(view.shape))
