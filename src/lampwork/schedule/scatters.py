"""Which steps of a scatter can be taken at once."""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import as_strides, axes, memory_order
from lampwork.ir.sizes import Axis, Shape, Size, at_most, axes_of, dot, stride_along


def position_limits(node: nodes.View | nodes.Gather | nodes.Scatter, rank: int, count: int) -> Shape:
    extents = {axis.number: axis.extent for size in node.index for axis in axes_of(size)}
    return tuple(extents.get(rank + number, 1) for number in range(count))


def independent_dimensions(node: nodes.Scatter) -> tuple[int, ...]:
    """The dimensions of the updates along which no two write to one place, outermost in memory first."""
    base, updates, *positions = node.operands
    walked = axes((*updates.shape, *position_limits(node, updates.rank, len(positions))))
    strided = as_strides(dot(node.index, base.strides), walked)
    order = [d for d in (memory_order(strided[0]) if strided else range(updates.rank)) if d < updates.rank]
    if not positions and node.combine is None:
        return tuple(order)  # such a scatter is a write through a view, and those do not overlap themselves

    def has_own_coordinate(axis: Axis) -> bool:
        return any(axes_of(size) == {axis} and _is_nonzero(stride_along(size, axis)) for size in node.index)

    apart = strided[0] if strided and _never_meet(walked, strided[0]) else (0,) * len(walked)
    return tuple(d for d in order if updates.shape[d] == 1 or apart[d] != 0 or has_own_coordinate(walked[d]))


def _is_nonzero(stride: Size | None) -> bool:
    return isinstance(stride, int) and stride != 0


def _never_meet(walked: tuple[Axis, ...], strides: Shape) -> bool:
    """Whether each stride that is not zero steps over all that the smaller ones reach."""
    reach: Size = 0
    for dimension in reversed(memory_order(strides)):
        if strides[dimension] != 0:
            if not at_most(reach + 1, strides[dimension]):
                return False
            reach = reach + (walked[dimension].extent - 1) * strides[dimension]
    return True
