"""Makes one elementwise expression of a value that is written piece by piece, so that it fuses with its users.

a = empty(); b = scatter(a, x, at 0); c = scatter(b, y, at 32)   ->   c = select(i < 32, x[i % 32], y[i % 32])
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import compose, coordinates
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import Shape, Size, at_most, axes_of
from lampwork.schedule.rewriter import Rewriter, rewrites

_MOST_PIECES = 4
"""Each element is read from every piece. Constant ones, such as margins, do not count."""


@rewrites(nodes.Scatter, moves_reads=True)
def select_among_pieces(node: nodes.Scatter, rewriter: Rewriter) -> None:
    if node.result in rewriter.written or not (pieces := _pieces(node, rewriter)):
        return
    shape = node.result.shape
    result = _stretched(*pieces[0], shape, rewriter)
    for piece, corner in pieces[1:]:
        stretched = _stretched(piece, corner, shape, rewriter)
        for at, start, length, whole in zip(coordinates(shape), corner, piece.shape, shape, strict=True):
            for margin in [at - start] * (start != 0) + [start + length - 1 - at] * (start + length != whole):
                zero = rewriter.add(nodes.Constant(0), (), torch.int64, ())
                operands = zero, rewriter.add(nodes.Iota(margin), (), torch.int64, shape)
                is_inside = rewriter.add(nodes.Elementwise("le"), operands, torch.bool, shape)
                stretched = rewriter.add(
                    nodes.Elementwise("select"), (is_inside, stretched, result), piece.dtype, shape
                )
        result = stretched
    result = rewriter.copy(result)
    result.pinned = node.result.pinned
    rewriter.replace(result)


def _pieces(last: nodes.Scatter, rewriter: Rewriter) -> list[tuple[Value, Shape]] | None:
    """Each with its corner, in the order of writing."""
    pieces, node = [], last
    while True:
        base, piece, *positions = node.operands
        if positions or node.combine or piece.rank != base.rank or not all(at_most(1, size) for size in piece.shape):
            return None
        corner = tuple(at - own for at, own in zip(node.index, coordinates(piece.shape), strict=True))
        if any(map(axes_of, corner)) or nodes.source_of(piece) in rewriter.written or piece in rewriter.written:
            return None
        pieces.append((piece, corner))
        if len(rewriter.users[base]) > 1 or not isinstance(base.node, nodes.Scatter | nodes.Empty):
            return None
        if not isinstance(base.node, nodes.Scatter):
            read = sum(not isinstance(nodes.source_of(piece).node, nodes.Constant) for piece, _ in pieces)
            return pieces[::-1] if read <= _MOST_PIECES else None
        node = base.node


def _stretched(piece: Value, corner: Shape, shape: Shape, rewriter: Rewriter) -> Value:
    """A piece that repeats to fill the shape. Unlike clamping, that keeps neighbours together for vector loads."""

    def wrapped(at: Size, start: Size, length: Size, whole: Size) -> Size:
        return at if length == whole else (at + -start % length) % length

    index = tuple(map(wrapped, coordinates(shape), corner, piece.shape, shape))
    if isinstance(view := piece.node, nodes.View):
        piece, index = view.operands[0], compose(view.index, index)
    return rewriter.view(piece, shape, index)
