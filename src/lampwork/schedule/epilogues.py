"""Finds the elementwise work that can follow a matmul or convolution while each tile of it is still in the cache.

r = matmul(x, w); a = r + bias; b = sigmoid(a); c = a * b; d = sum(c)   ->   the epilogue is a, b, c, and stores c
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass

from lampwork.ir import nodes
from lampwork.ir.indexing import Index, as_strides, axes, coordinates, dense_order, flatten, unflatten
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import Shape, dot, product, stride_along
from lampwork.schedule.writes import Writes


@dataclass
class Epilogue:
    anchor: nodes.Product
    tile_shape: Shape
    """The anchor's result as the tuned kernel sees it: batch, rows, columns."""
    members: list[Value]
    """The values from the anchor's result up to the one that is stored."""
    index: Index
    """The element of that value which each element of the tile becomes."""


def find_epilogues(graph: Graph, writes: Writes, longest: int) -> list[Epilogue]:
    users = nodes.users_of(graph)

    # Backwards, so that where two anchors meet, the later one takes the node and reads the earlier from memory.
    epilogues, claimed = [], set[Value]()
    for node in reversed(graph.nodes):
        if isinstance(node, nodes.Product):
            epilogues.append(_grow(node, graph, users, claimed, writes, longest))
            claimed.update(epilogues[-1].members)
    return epilogues


def _grow(
    anchor: nodes.Product,
    graph: Graph,
    users: dict[Value, list[Node]],
    claimed: set[Value],
    writes: Writes,
    longest: int,
) -> Epilogue:
    """Follows the anchor's users for as long as it can, and keeps the longest run that one value alone leaves."""
    tile_shape, order = _tiling(anchor)
    indices = {anchor.result: unflatten(flatten(coordinates(tile_shape), tile_shape), anchor.result.shape, order)}
    best = Epilogue(anchor, tile_shape, [anchor.result], indices[anchor.result])
    deadline = min(writes.next_write(nodes.source_of(operand), anchor) for operand in anchor.operands)
    deadline = min(deadline, writes.deadline(anchor))

    waiting = [writes.position[user] for user in users[anchor.result]]
    heapq.heapify(waiting)
    while waiting and len(indices) < longest:
        position = heapq.heappop(waiting)
        node = graph.nodes[position]
        if node.results and node.result in indices:
            continue
        if _updates_in_place(node, indices) and position < deadline and not waiting and node.result not in claimed:
            is_regular = stride_along(dot(indices[node.operands[1]], node.result.strides), axes(tile_shape)[-1]) == 1
            if is_regular and writes.loops[node] == writes.loops[anchor] and not graph.is_constant(anchor):
                return Epilogue(anchor, tile_shape, [*indices, node.result], indices[node.operands[1]])
        index = _index_of_result(node, indices)
        if index is None or node.result in claimed or position > deadline:
            break
        if graph.is_constant(node) != graph.is_constant(anchor) or writes.loops[node] != writes.loops[anchor]:
            break
        value = node.result
        indices[value] = index
        is_alone = all(later == position for later in waiting)
        is_regular = stride_along(dot(index, value.strides), axes(tile_shape)[-1]) is not None
        if is_alone and is_regular and isinstance(node, nodes.Elementwise):
            best = Epilogue(anchor, tile_shape, list(indices), index)
        if value.pinned is not None:
            break
        deadline = min(deadline, writes.deadline(node))
        for user in users[value]:
            heapq.heappush(waiting, writes.position[user])
    return best


def _tiling(anchor: nodes.Product) -> tuple[Shape, tuple[int, ...] | None]:
    """The shape that tiles are cut from, and the order in which that has the result's dimensions."""
    shape = anchor.result.shape
    if isinstance(anchor, nodes.QuantizedProduct):
        return (1, *shape), None
    if isinstance(anchor, nodes.Matmul):
        return (product(shape[:2]), *shape[2:]), None
    if anchor.has_channels_last:
        return (1, shape[0] * product(shape[2:]), shape[1]), anchor.result.order
    return (*shape[:2], product(shape[2:])), None


def _updates_in_place(node: Node, indices: dict[Value, Index]) -> bool:
    """Whether it adds or writes one of these values to memory of the same shape, as a sum of gradients does."""
    if not isinstance(node, nodes.Scatter) or node.combine not in ("add", None) or len(node.operands) > 2:
        return False
    base, updates = node.operands
    is_whole = base.shape == updates.shape and node.index == coordinates(base.shape)
    return is_whole and updates in indices and base not in indices


def _index_of_result(node: Node, indices: dict[Value, Index]) -> Index | None:
    """Which of a node's elements each element of the tile becomes, if they pair off one to one."""
    if isinstance(node, nodes.Elementwise):
        known = {(operand.shape, indices[operand]) for operand in node.operands if operand in indices}
        shape, index = known.pop()
        return index if not known and shape == node.result.shape else None
    if isinstance(node, nodes.View):
        source, shape = node.operands[0], node.result.shape
        strided = as_strides(flatten(node.index, source.shape), axes(shape))
        if strided and strided[1] == 0 and source.elements == node.result.elements:
            order = dense_order(shape, strided[0])
            return None if order is None else unflatten(flatten(indices[source], source.shape), shape, order)
    return None
