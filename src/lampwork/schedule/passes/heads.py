"""Lets attention share keys and values among heads itself, where the program has repeated them for each head.

attention(q, view(k)[b, h // 3, t, d], view(v)[b, h // 3, t, d])   ->   attention(q, k, v), with a third of the heads
"""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import compose, coordinates
from lampwork.ir.nodes import Value
from lampwork.schedule.rewriter import Rewriter, rewrites

_SHARED = ("key", "value")


@rewrites(nodes.Attention, moves_reads=True)
def share_repeated_heads(attention: nodes.Attention, rewriter: Rewriter) -> None:
    if isinstance(attention, nodes.AttentionBackward):  # it has a gradient for each head
        return
    named = attention.named
    views = [view for role in _SHARED if isinstance(view := named[role].node, nodes.View)]
    heads = named["key"].shape[1]
    if len(views) < len(_SHARED) or not isinstance(heads, int):
        return
    if any(view.result in rewriter.stale or view.operands[0] in rewriter.stale for view in views):
        return
    for group in (one for one in range(heads, 1, -1) if heads % one == 0):
        if all(_repeats(view, group) for view in views):
            named.update(zip(_SHARED, (_first_of_each(view, group, rewriter) for view in views), strict=True))
            attention.operands = tuple(named.values())
            return


def _first_of_each(view: nodes.View, group: int, rewriter: Rewriter) -> Value:
    batch, heads, *rest = view.result.shape
    b, h, *others = coordinates(shape := (batch, heads // group, *rest))
    return rewriter.view(view.operands[0], shape, compose(view.index, (b, h * group, *others)))


def _repeats(view: nodes.View, group: int) -> bool:
    batch, heads, *rest = view.result.shape
    b, h, *others = coordinates((batch, heads // group, *rest))
    return len({compose(view.index, (b, h * group + member, *others)) for member in range(group)}) == 1
