"""Keeps the channels of each pixel together in memory, where convolutions are then faster.

a = convolution(x, w); b = relu(a); c = depthwise(b, v)   ->   the same, with a, b and c stored channels last

A depthwise convolution has a channel in each lane, and would otherwise transpose both its image and its result. Values
that loops compute from one another must agree on a layout, so the choice is made for a whole region of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from lampwork.ir import nodes
from lampwork.ir.indexing import axes
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import axes_of, estimate, stride_along

_CHANNELS = 1
"""The dimension of the channels in a convolution's image and result."""
_FEWEST_CHANNELS = 8
"""Fewer would leave most lanes of the loops idle."""

_Link = tuple[Value, int | None]
"""A neighbour with the dimension that its channels are in, or None if they are spread over several."""


@dataclass(eq=False)
class _Region:
    dimensions: dict[Value, int] = field(default_factory=dict)
    """Where each value has its channels."""
    is_held: bool = False
    """Whether something in it is, or had better be, laid out another way."""
    is_drawn: bool = False
    """Whether something in it has its channels last already."""


def put_channels_last(graph: Graph) -> None:
    _choose_regions(graph, _is_depthwise)


def put_all_channels_last(graph: Graph) -> None:
    """For a target on which every convolution is faster so."""
    _choose_regions(graph, lambda _: True)


def _choose_regions(graph: Graph, gains: Callable[[nodes.Convolution], bool]) -> None:
    convolutions = [node for node in graph.nodes if isinstance(node, nodes.Convolution)]
    quantized = [node for node in graph.nodes if isinstance(node, nodes.QuantizedProduct) and node.windows]
    if not (convolutions or quantized) or graph.inputs_overlap:
        return
    users = nodes.users_of(graph)

    regions: dict[Value, _Region] = {}
    pixels = [side for node in quantized for side in (node.operands[0].node.operands[0], node.result)]
    for value in (*(side for node in convolutions for side in (node.operands[0], node.result)), *pixels):
        if value not in regions:
            _explore(value, users, regions)

    # A pointwise convolution is a plain matmul if both its sides agree, so it carries the choice further.
    across: dict[_Region, list[_Region]] = defaultdict(list)
    waiting = [regions[value] for value in pixels]  # a quantized convolution has no other layout
    for node in convolutions:
        before, after = regions[node.operands[0]], regions[node.result]
        if gains(node):
            waiting += before, after
        elif node.groups == 1 and node.operands[1].shape[2:] == (1, 1, 1):
            across[before].append(after)
            across[after].append(before)
    chosen = {region for region in regions.values() if region.is_drawn and not region.is_held}
    while waiting:
        if not (region := waiting.pop()).is_held:
            chosen.add(region)
            waiting += across.pop(region, ())

    for region in chosen:
        for value, dimension in region.dimensions.items():
            if not _is_fixed(value):
                value.innermost = dimension


def _is_depthwise(node: nodes.Convolution) -> bool:
    return node.groups == node.operands[0].shape[_CHANNELS] == node.result.shape[_CHANNELS]


def _is_fixed(value: Value) -> bool:
    free = (nodes.Elementwise, nodes.View, nodes.Gather, nodes.Scatter, nodes.Empty, nodes.Reduce, nodes.Convolution)
    return value.pinned is not None or not isinstance(value.node, free)


def _explore(start: Value, users: dict[Value, list[Node]], regions: dict[Value, _Region]) -> None:
    region = _Region(is_held=estimate(start.shape[_CHANNELS]) < _FEWEST_CHANNELS)
    waiting: list[_Link] = [(start, _CHANNELS)]
    while waiting:
        value, dimension = waiting.pop()
        if dimension is None or region.dimensions.get(value, dimension) != dimension:
            region.is_held = True
        elif value is not start and _is_broadcast(value, dimension):
            continue
        elif regions.setdefault(value, region) is not region:
            region.is_held = regions[value].is_held = True
        elif value not in region.dimensions:
            region.dimensions[value] = dimension
            if (is_last := _has_channels_last(value, dimension)) is not None:
                region.is_drawn |= is_last
                region.is_held |= not is_last
            for node in (value.node, *users[value]):
                waiting += _links(node, value, dimension)


def _has_channels_last(value: Value, dimension: int) -> bool | None:
    """Whether a value has its channels last. None means that this is still open, or makes no difference."""
    if isinstance(view := value.node, nodes.View) and isinstance(view.operands[0].node, nodes.Input):
        if _is_broadcast(value, dimension):
            return None
        return stride_along(view.index[0], axes(value.shape)[dimension]) == 1
    if not _is_fixed(value) or all(size == 1 for size in value.shape[1:dimension] + value.shape[dimension + 1 :]):
        return None
    return value.strides[dimension] == 1


def _is_broadcast(value: Value, dimension: int) -> bool:
    """Over the channels, or over the pixels as a bias is. It then suits either layout."""
    if not isinstance(value.node, nodes.View) or (value.rank, value.node.operands[0].rank) == (2, 5):  # rows of pixels
        return False
    used = {axis.number for size in value.node.index for axis in axes_of(size)}
    return dimension not in used or used <= {0, dimension}


def _links(node: Node, value: Value, dimension: int) -> Iterator[_Link]:
    """The values that one node ties to a value, which is its result or one of its operands."""
    match node:
        case nodes.Elementwise():
            yield from ((other, dimension) for other in (node.result, *node.operands) if other.shape == value.shape)
        case nodes.Reduce() if dimension < node.result.rank:
            yield from ((other, dimension) for other in (node.result, *node.operands))
        case nodes.View() | nodes.Gather() if value is node.result:
            if not (_is_broadcast(value, dimension) or isinstance(node.operands[0].node, nodes.Input)):
                yield node.operands[0], _indexed_by(node, value, dimension)
        case nodes.View() | nodes.Gather() if value is node.operands[0]:
            yield from _walker_of(node, node.result, dimension)
        case nodes.Scatter() if value is node.operands[1]:
            yield node.result, _indexed_by(node, value, dimension)
        case nodes.Scatter() if value in (node.result, node.operands[0]):
            yield from ((other, dimension) for other in (node.result, node.operands[0]))
            yield from _walker_of(node, node.operands[1], dimension)
        case nodes.Scan() | nodes.Sort() | nodes.Fourier() | nodes.LoopEnd():
            yield value, None
        case _ if value in node.reads_densely:
            yield value, None


def _indexed_by(node: nodes.View | nodes.Gather | nodes.Scatter, walked: Value, dimension: int) -> int | None:
    """The one coordinate of a node's index that steps along with a dimension of what it walks."""
    axis = axes(walked.shape)[dimension]
    found = [place for place, size in enumerate(node.index) if axis in axes_of(size)]
    return found[0] if len(found) == 1 and stride_along(node.index[found[0]], axis) == 1 else None


def _walker_of(node: nodes.View | nodes.Gather | nodes.Scatter, walked: Value, dimension: int) -> Iterator[_Link]:
    """The reverse of `_indexed_by`. What takes a single channel is tied to nothing."""
    if moving := [axis.number for axis in axes_of(node.index[dimension])]:
        is_whole = len(moving) == 1 and moving[0] < walked.rank and _indexed_by(node, walked, moving[0]) == dimension
        yield walked, moving[0] if is_whole else None
