"""Recognises the nodes that read a weight as a linear layer, a convolution or an embedding does."""

from __future__ import annotations

from typing import NamedTuple

from lampwork.ir import nodes
from lampwork.ir.indexing import Index, axes, compose, coordinates, flatten
from lampwork.ir.nodes import Node, Value
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import Axis, Size, Symbol, as_atom, axes_of, divide_exactly, product, substitute, symbols_of
from lampwork.schedule.weight_formats import Use


class Layer(NamedTuple):
    use: Use
    source: Value
    """What the weight is a view of."""
    shape: tuple[int, ...]
    """The weight as `[outputs, channels, z, y, x]`."""
    element: Index
    """The element of the source for each of those."""
    expert: Size = 0
    """If the weight is that of several experts, the one that the node reads."""

    @property
    def weight(self) -> tuple[Value, tuple[int, ...], Index]:
        """A key that is equal for layers with one weight, such as an embedding and the head that is tied to it."""
        return self.source, self.shape, self.element

    @property
    def is_whole(self) -> bool:
        """Whether the weight is just its source, in row-major order."""
        address = flatten(self.element, self.source.shape)
        return self.source.elements == product(self.shape) and address == flatten(coordinates(self.shape), self.shape)


def layer_of(node: Node) -> Layer | None:
    match node:
        case nodes.Matmul():
            (depth, columns), weight = node.operands[1].shape[2:], node.operands[1]
            source, index = _behind_views(weight, coordinates(weight.shape))
            if any(axis.number < 2 for size in index for axis in axes_of(size)):  # it differs over the batch
                return None
            if symbols := symbols_of(*index):
                return _one_of_the_experts(source, index, columns, depth, symbols)
            column, step, *_ = coordinates(shape := (columns, depth, 1, 1, 1))
            return _layer("linear", 1, source, shape, compose(index, (0, 0, step, column)))
        case nodes.Convolution():
            weight = node.operands[1]
            source, index = _behind_views(weight, coordinates(weight.shape))
            return _layer("convolution", node.groups, source, weight.shape, index)
        case nodes.Gather() if _takes_rows(node):
            table = node.operands[0]
            row, channel, *_ = coordinates(shape := (table.shape[0], table.shape[1], 1, 1, 1))
            source, index = _behind_views(table, (row, channel))
            return _layer("embedding", 1, source, shape, index)
    return None


def _one_of_the_experts(source: Value, index: Index, columns: Size, depth: Size, symbols: set[Symbol]) -> Layer | None:
    """The source must be equal matrices end to end, of which a symbol picks one."""
    expert, each = min(symbols), columns * depth
    address, experts = flatten(index, source.shape), divide_exactly(source.elements, each)
    if len(symbols) > 1 or experts is None or address != substitute(address, {expert: 0}) + expert.expr * each:
        return None
    row, step, *_ = coordinates(shape := (experts * columns, depth, 1, 1, 1))
    element = tuple(substitute(one, {expert: row // columns}) for one in compose(index, (0, 0, step, row % columns)))
    layer = _layer("experts", experts, source, shape, element)
    return layer and layer._replace(expert=expert.expr)


def _layer(kind: str, groups: Size, source: Value, shape: tuple[Size, ...], index: Index) -> Layer | None:
    sizes = tuple(size for size in (groups, *shape) if isinstance(size, int) and size > 0)
    if len(sizes) <= len(shape) or source.dtype not in TUNED:
        return None
    groups, outputs, channels, z, y, x = sizes
    return Layer(Use(kind, groups, outputs // groups, channels, z * y * x), source, sizes[1:], index)  # type: ignore[arg-type]


def _behind_views(value: Value, index: Index) -> tuple[Value, Index]:
    """Also looks behind the cast of a dequantized weight to its model's dtype, which could only lose bits."""
    while True:
        node = value.node
        if isinstance(node, nodes.View):
            value, index = node.operands[0], compose(node.index, index)
        elif isinstance(node, nodes.Elementwise) and node.primitive in ("copy", "cast") and _is_dequantized(value):
            value = node.operands[0]
        else:
            return value, index


def _is_dequantized(value: Value) -> bool:
    while isinstance(value.node, nodes.View) or getattr(value.node, "primitive", None) in ("copy", "cast"):
        if value.dtype not in TUNED:
            return False
        value = value.node.operands[0]
    return isinstance(value.node, nodes.Dequantize)


def _takes_rows(node: nodes.Gather) -> bool:
    """Whether it takes whole rows of a matrix, at positions that are the same along each row."""
    if len(node.operands) != 2 or node.operands[0].rank != 2 or node.result.rank == 0:
        return False
    (table, positions), along, row = node.operands, axes(node.result.shape)[-1], as_atom(node.index[0])
    is_whole_row = node.index[1] == along.expr and along.extent == table.shape[1]
    is_spread = isinstance(positions.node, nodes.View) and not any(
        along in axes_of(one) for one in positions.node.index
    )
    return is_whole_row and is_spread and isinstance(row, Axis) and row.number == node.result.rank
