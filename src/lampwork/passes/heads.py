"""Lets attention share keys and values among heads itself, where the program has repeated them for each head.

attention(q, view(k)[b, h // 3, t, d], view(v)[b, h // 3, t, d])   ->   attention(q, k, v), with a third of the heads
"""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import compose, coordinates
from lampwork.ir.nodes import Graph, Node, Value

_SHARED = ("key", "value")


def share_repeated_heads(graph: Graph) -> None:
    if graph.inputs_overlap:
        return
    stale: set[Value] = set()
    ordered: list[Node] = []
    for node in graph.nodes:
        stale.update(old for old, _ in node.overwrites)
        if type(node) is nodes.Attention:  # the gradient has a result for each head
            ordered += _share(node, stale)
        ordered.append(node)
    graph.nodes = ordered


def _share(attention: nodes.Attention, stale: set[Value]) -> list[nodes.View]:
    """Returns the views that it takes from now on."""
    named = attention.named
    views = [view for role in _SHARED if isinstance(view := named[role].node, nodes.View)]
    heads = named["key"].shape[1]
    if len(views) < len(_SHARED) or not isinstance(heads, int):
        return []
    if any(view.result in stale or view.operands[0] in stale for view in views):
        return []
    for group in (one for one in range(heads, 1, -1) if heads % one == 0):
        if all(_repeats(view, group) for view in views):
            fewer = [_first_of_each(view, group) for view in views]
            named.update(zip(_SHARED, (view.result for view in fewer), strict=True))
            attention.operands = tuple(named.values())
            return fewer
    return []


def _repeats(view: nodes.View, group: int) -> bool:
    batch, heads, *rest = view.result.shape
    b, h, *others = coordinates((batch, heads // group, *rest))
    return len({compose(view.index, (b, h * group + member, *others)) for member in range(group)}) == 1


def _first_of_each(view: nodes.View, group: int) -> nodes.View:
    batch, heads, *rest = view.result.shape
    result = Value(view.result.dtype, (batch, heads // group, *rest))
    b, h, *others = coordinates(result.shape)
    index = compose(view.index, (b, h * group, *others))
    result.node = fewer = nodes.View(index, operands=view.operands, results=(result,), origin=view.origin)
    return fewer
