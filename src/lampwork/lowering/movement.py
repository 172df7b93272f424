"""Operators that copy elements to other places: joining, padding, flipping and tiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand, replaced
from lampwork.ir.sizes import Size, at_most, maximum, minimum
from lampwork.lowering.elementwise import require_representable
from lampwork.lowering.table import lowers

_HALVES_OF_A_HEAD = (16, 32, 48, 64, 128)


def place(base: Array, piece: Array, starts: Sequence[Size]) -> Array:
    """Writes a block into a value that nothing else has."""
    return base.builder.scatter(base, piece, lambda *index: [i + start for i, start in zip(index, starts, strict=True)])


@lowers("cat")
def cat(b: Builder, out: Ref, tensors: Sequence[Array], dimension: int) -> Array:
    pieces = [tensor.to(out.dtype) for tensor in tensors if 0 not in tensor.shape]
    if len(pieces) == 1:
        return pieces[0]
    is_pair = len(pieces) == 2 and pieces[0].shape == pieces[1].shape and pieces[0].shape[:-1] == out.shape[:-1]
    if is_pair and pieces[0].shape[-1] in _HALVES_OF_A_HEAD:
        return _side_by_side(*pieces)
    result, origin = b.empty(out.dtype, out.shape), (0,) * len(out.shape)
    start: Size = 0
    for piece in pieces:
        result = place(result, piece, replaced(origin, dimension, start))
        start += piece.shape[dimension]
    return result


def _side_by_side(first: Array, second: Array) -> Array:
    """As a choice for each element, which fuses with its users. A rotary embedding is then one kernel and not three."""
    b, (*rows, half) = first.builder, first.shape
    both = [b.view(one, (*rows, 2, half), lambda *at: (*at[:-2], at[-1])) for one in (first, second)]
    return b.reshape(b.iota((2, 1), lambda which, _: which).eq(0).select(*both), (*rows, 2 * half))


@lowers("stack")
def stack(b: Builder, out: Ref, tensors: Sequence[Array], dimension: int) -> Array:
    return cat(b, out, [b.reshape(tensor, replaced(out.shape, dimension, 1)) for tensor in tensors], dimension)


def pad(x: Array, before: Sequence[Size], shape: Sequence[Size], fill: Operand) -> Array:
    """A value of some shape that has `x` from the index `before` on. Whatever of `x` falls outside is cut off."""
    b, starts = x.builder, [maximum(margin, 0) for margin in before]
    for dimension, (margin, start, size) in enumerate(zip(before, starts, shape, strict=True)):
        kept = maximum(minimum(x.shape[dimension] + margin, size) - start, 0)
        x = b.narrow(x, dimension, start - margin, kept)
    if x.shape == tuple(shape):
        return x
    if 0 in x.shape or not all(at_most(1, size) for size in x.shape):
        return place(b.full(fill, x.dtype, shape), x, starts) if 0 not in x.shape else b.full(fill, x.dtype, shape)

    result, filler = b.empty(x.dtype, shape), b.cast(fill, x.dtype)
    for dimension, (start, size) in enumerate(zip(starts, x.shape, strict=True)):  # only the margins are filled
        for first, length in ((0, start), (start + size, shape[dimension] - start - size)):
            if length != 0:
                margin_shape = (*x.shape[:dimension], length, *shape[dimension + 1 :])
                corner = (*starts[:dimension], first, *[0] * (len(shape) - dimension - 1))
                result = place(result, b.broadcast(filler, margin_shape), corner)
    return place(result, x, starts)


def _margins(rank: int, amounts: Sequence[Size]) -> list[Size]:
    """Torch lists pairs from the last dimension backwards."""
    return [*[0] * (rank - len(amounts) // 2), *reversed(amounts[::2])]


@lowers("constant_pad_nd")
def constant_pad(b: Builder, out: Ref, x: Array, amounts: Sequence[Size], fill: Operand) -> Array:
    require_representable(b, fill, out.dtype)
    return pad(x, _margins(x.rank, amounts), out.shape, fill)


def _reflect(i: Size, size: Size) -> Size:
    return minimum(maximum(i, -i), 2 * (size - 1) - i)


def _replicate(i: Size, size: Size) -> Size:
    return minimum(maximum(i, 0), size - 1)


def _edge_padding(name: str, fold: Callable[[Size, Size], Size]) -> None:
    def source(index: Sequence[Size], shape: Sequence[Size], amounts: Sequence[Size]) -> list[Size]:
        return [fold(i - m, size) for i, m, size in zip(index, _margins(len(shape), amounts), shape, strict=True)]

    @lowers(*(f"{name}{rank}d" for rank in (1, 2, 3)))
    def forward(b: Builder, out: Ref, x: Array, amounts: Sequence[Size]) -> Array:
        return b.view(x, out.shape, lambda *index: source(index, x.shape, amounts))

    @lowers(*(f"{name}{rank}d_backward" for rank in (1, 2, 3)))
    def backward(b: Builder, out: Ref, grad: Array, x: Array, amounts: Sequence[Size]) -> Array:
        zeros = b.full(0, grad.widen().dtype, x.shape)
        return b.scatter(zeros, grad.widen(), lambda *index: source(index, x.shape, amounts), combine="add")


_edge_padding("reflection_pad", _reflect)
_edge_padding("replication_pad", _replicate)


@lowers("flip")
def flip(b: Builder, out: Ref | None, x: Array, dimensions: Sequence[int]) -> Array:
    flipped = {dimension % max(x.rank, 1) for dimension in dimensions}
    return b.view(x, x.shape, lambda *index: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(index)])


@lowers("repeat")
def repeat(b: Builder, out: Ref, x: Array, _: Sequence[Size]) -> Array:
    return b.view(
        x, out.shape, lambda *index: [i % size for i, size in zip(index[::-1], x.shape[::-1], strict=False)][::-1]
    )


@lowers("roll")
def roll(b: Builder, out: Ref, x: Array, shifts: Sequence[Size], dimensions: Sequence[int]) -> Array:
    if not dimensions:
        return b.reshape(roll(b, out, b.reshape(x, (x.elements,)), shifts, (0,)), out.shape)
    for shift, dimension in zip(shifts, dimensions, strict=True):
        size = x.shape[dimension]
        if size != 0 and (moved := shift % maximum(size, 1)) != 0:
            start = replaced((0,) * x.rank, dimension, moved)
            rolled = place(b.empty(x.dtype, x.shape), b.narrow(x, dimension, 0, size - moved), start)
            x = place(rolled, b.narrow(x, dimension, size - moved, moved), (0,) * x.rank)
    return x


def _diagonal_number(b: Builder, x: Array) -> Array:
    return b.iota(x.shape[-2:], lambda row, column: column - row)


lowers("tril")(lambda b, out, x, diagonal: (_diagonal_number(b, x) <= diagonal).select(x, 0))
lowers("triu")(lambda b, out, x, diagonal: (_diagonal_number(b, x) >= diagonal).select(x, 0))


@lowers("pixel_shuffle")
def pixel_shuffle(b: Builder, out: Ref, x: Array, factor: int) -> Array:
    def source(*index: Size) -> list[Size]:
        *batch, channel, row, column = index
        return [*batch, (channel * factor + row % factor) * factor + column % factor, row // factor, column // factor]

    return b.view(x, out.shape, source)


@lowers("pixel_unshuffle")
def pixel_unshuffle(b: Builder, out: Ref, x: Array, factor: int) -> Array:
    def source(*index: Size) -> list[Size]:
        *batch, channel, row, column = index
        return [
            *batch,
            channel // factor**2,
            row * factor + channel // factor % factor,
            column * factor + channel % factor,
        ]

    return b.view(x, out.shape, source) if 0 not in out.shape else b.empty(out.dtype, out.shape)


@lowers("channel_shuffle")
def channel_shuffle(b: Builder, out: Ref, x: Array, groups: Size) -> Array:
    each = x.shape[1] // groups
    return b.view(x, out.shape, lambda n, channel, *rest: [n, channel % groups * each + channel // groups, *rest])
