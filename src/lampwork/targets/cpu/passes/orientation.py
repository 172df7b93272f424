"""Chooses which way round to copy a matmul's factor, where it is no matter of strides and has to be copied.

matmul(a, view(x))   ->   matmul(a, transpose(view'(x))), if x runs along the view's rows rather than its columns
"""

from __future__ import annotations

from itertools import pairwise

from lampwork.ir import nodes
from lampwork.ir.indexing import Index, compose, coordinates
from lampwork.ir.sizes import dot, estimate
from lampwork.ir.views import can_read_through
from lampwork.schedule.rewriter import Rewriter, rewrites

_STEPS_TRIED = 16


@rewrites(nodes.View)
def orient_factors(view: nodes.View, rewriter: Rewriter) -> None:
    is_factor = any(isinstance(user, nodes.Matmul) for user in rewriter.users[view.result])
    if is_factor and not can_read_through(view.result) and _neighbours(view, 2) > _neighbours(view, 3):
        shape = _swapped(view.result.shape)
        copy = rewriter.view(view.operands[0], shape, compose(view.index, _swapped(coordinates(shape))))
        view.operands, view.index = (copy,), _swapped(coordinates(view.result.shape))


def _swapped(index: Index) -> Index:
    return (*index[:2], index[3], index[2])


def _neighbours(view: nodes.View, dimension: int) -> int:
    """How many of the first steps along a dimension lead to the next element of the source, or the one after."""
    steps = range(min(_STEPS_TRIED, estimate(view.result.shape[dimension])))
    indices = (compose(view.index, tuple(step * (d == dimension) for d in range(4))) for step in steps)
    addresses = [estimate(dot(index, view.operands[0].strides)) for index in indices]
    return sum(after - before in (1, 2) for before, after in pairwise(addresses))
