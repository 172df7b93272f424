"""Finds the kernel that each rounding of activations can be the end of, so that they are rounded while in the cache.

y = norm(x); r = round(view(y))   ->   the kernel that computes y writes r, and y only if something else reads it
"""

from __future__ import annotations

from collections.abc import Mapping

from lampwork.ir import nodes
from lampwork.ir.indexing import Index, compose, coordinates, flatten
from lampwork.ir.nodes import Graph, Value
from lampwork.ir.sizes import dot
from lampwork.schedule.epilogues import Epilogue
from lampwork.schedule.writes import Writes


def find_roundings(
    graph: Graph, epilogues: Mapping[Value, Epilogue], writes: Writes
) -> dict[Value, tuple[nodes.Round, Index]]:
    """For each value whose kernel rounds: the rounding, and the value's element for each row and column of that.

    A rounding's own operand is a view, which can always be given a kernel.
    """
    found: dict[Value, tuple[nodes.Round, Index]] = {}
    for node in graph.nodes:
        if isinstance(node, nodes.Round):
            matrix, *scaling = node.operands
            value, index = _source(matrix)
            is_free = value not in found and value not in graph.constants and value.elements == matrix.elements
            is_ready = all(writes.position[one.node] < writes.position[value.node] for one in scaling)
            is_ready = is_ready and writes.loops[value.node] == writes.loops[node]
            if not (is_free and is_ready and _can_round(value, index, node, epilogues.get(value))):
                value, index = matrix, coordinates(matrix.shape)
            found[value] = node, index
    return found


def _source(matrix: Value) -> tuple[Value, Index]:
    value, index = matrix, coordinates(matrix.shape)
    while isinstance(view := value.node, nodes.View):
        value, index = view.operands[0], compose(view.index, index)
    return value, index


def _can_round(value: Value, index: Index, rounding: nodes.Round, epilogue: Epilogue | None) -> bool:
    shape = rounding.operands[0].shape
    if dot(index, value.strides) != flatten(coordinates(shape), shape):
        return False
    if epilogue is None:
        return isinstance(value.node, nodes.Elementwise | nodes.Gather)
    tile = epilogue.tile_shape
    if tile != (1, *shape) or dot(epilogue.index, value.strides) != flatten(coordinates(tile), tile):
        return False
    anchor = epilogue.anchor
    has_whole_blocks = isinstance(anchor, nodes.QuantizedProduct) and anchor.factor.groups == 1
    return rounding.activations.rounding == "fixed" or (has_whole_blocks and rounding.activations.groups == 1)
