"""Reads at positions that are data. Each position is checked first, and a bad one raises what eager raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Indexer, PositionOperand, broadcast_shapes, replaced
from lampwork.ir.indexing import unflatten
from lampwork.ir.sizes import Shape, Size
from lampwork.lowering.movement import stack
from lampwork.lowering.table import Declined, lowers


def checked(
    positions: Array, limit: Size, error: type[Exception], message: str, wraps: bool = False
) -> PositionOperand:
    """Checks that positions are in range. With `wraps`, a negative position counts from the end."""
    positions = positions.to(torch.int64)
    positions.builder.check((positions >= (-limit if wraps else 0)) & (positions < limit), error, message)
    return (positions < 0).select(positions + limit, positions) if wraps else positions, limit


def out_of_bounds(dimension: int, size: Size) -> str:
    return f"index is out of bounds for dimension {dimension}" + (f" with size {size}" if isinstance(size, int) else "")


def with_an_axis(x: Array) -> Array:
    return x if x.rank else x.builder.reshape(x, (1,))


def spread(positions: Array, shape: Shape, first: int) -> Array:
    """Lays the axes of some positions along those of a shape, from the axis `first` on."""
    return positions.builder.reshape(positions, (*positions.shape, *[1] * (len(shape) - first - positions.rank)))


def take_along(x: Array, dimension: int, positions: Array) -> Array:
    """Gathers along a dimension, at positions that are known to be in range."""
    position = (positions, x.shape[dimension])
    return x.builder.gather(x, positions.shape, [position], lambda *at: replaced(at[:-1], dimension, at[-1]))


def take_slices(x: Array, dimension: int, positions: Array) -> Array:
    """Takes slices along a dimension, at a list of positions that are known to be in range."""
    shape = replaced(x.shape, dimension, positions.shape[0])
    position = (spread(positions, shape, dimension), x.shape[dimension])
    return x.builder.gather(x, shape, [position], lambda *at: replaced(at[:-1], dimension, at[-1]))


@lowers("embedding")
def embedding(b: Builder, out: Ref, table: Array, ids: Array, *_: Any) -> Array:
    rows, limit = checked(ids, table.shape[0], IndexError, "index out of range in self")
    return b.gather(table, out.shape, [(spread(rows, out.shape, 0), limit)], lambda *at: (at[-1], at[-2]))


@lowers("index_select")
def index_select(b: Builder, out: Ref, x: Array, dimension: int, positions: Array) -> Array:
    if 0 in out.shape:
        raise Declined  # what eager checks then depends on which size is zero
    x = with_an_axis(x)
    dimension %= x.rank
    error = RuntimeError if dimension == 1 and out.strides[-1] == 1 else IndexError
    rows, _ = checked(with_an_axis(positions), x.shape[dimension], error, "index out of range in self")
    return b.reshape(take_slices(x, dimension, rows), out.shape)


@lowers("gather")
def gather(b: Builder, out: Ref, x: Array, dimension: int, positions: Array, _: bool) -> Array:
    if 0 in out.shape:
        return b.empty(out.dtype, out.shape)
    x, positions = with_an_axis(x), with_an_axis(positions)
    size = x.shape[dimension]
    return b.reshape(
        take_along(x, dimension, checked(positions, size, RuntimeError, out_of_bounds(dimension, size))[0]), out.shape
    )


@lowers("take")
def take(b: Builder, out: Ref, x: Array, positions: Array) -> Array:
    position = checked(positions, x.elements, IndexError, "out of range: tried to access an index", wraps=True)
    return b.gather(x, out.shape, [position], lambda *at: unflatten(at[-1], x.shape))


def true_places(mask: Array, hint: int = 64) -> list[Array]:
    """For each axis of a mask, the coordinates of its true elements, in row-major order."""
    b, flat = mask.builder, mask.builder.reshape(mask.to(torch.bool), (mask.elements,))
    ones = flat.to(torch.int64)
    found = b.count(b.reduce("sum", ones, [0]), hint)
    targets = flat.select(b.emit(nodes.Scan("add"), (ones,), torch.int64, flat.shape) - 1, found)  # the last is a bin
    places = b.scatter(
        b.empty(torch.int64, (found + 1,)), b.iota(flat.shape, lambda i: i), lambda _, at: (at,), [(targets, found + 1)]
    )
    position = (b.narrow(places, 0, 0, found), mask.elements)
    return [
        b.gather(
            b.iota(mask.shape, lambda *at, axis=axis: at[axis]),
            (found,),
            [position],
            lambda _, at: unflatten(at, mask.shape),
        )
        for axis in range(mask.rank)
    ]


@lowers("nonzero")
def nonzero(b: Builder, out: Ref, x: Array) -> Array:
    columns = true_places(with_an_axis(x))
    b.bind(out.shape[0], b.cast(columns[0].shape[0], torch.int64))
    return (
        stack(b, out, [b.broadcast(column, out.shape[:1]) for column in columns], 1)
        if x.rank
        else b.empty(out.dtype, out.shape)
    )


class Subscript(NamedTuple):
    """What `x[i, :, j]` walks over, and where each step leads."""

    shape: Shape
    positions: list[PositionOperand]
    indexer: Indexer


def subscript(shape: Shape, indices: Sequence[Array | None]) -> Subscript:
    """The indices broadcast together. Their axes replace those that they index, or lead if those are apart."""
    given = {dimension: index for dimension, index in enumerate(indices) if index is not None}
    if is_mask := any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        (first, mask), *others = given.items()
        if others or not mask.rank:
            raise Declined  # whether they broadcast would depend on the data
        given = dict(enumerate(true_places(mask), first))
    if not given:
        raise Declined
    block = broadcast_shapes(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    whole = [size for dimension, size in enumerate(shape) if dimension not in given]
    walked = (*whole[:first], *block, *whole[first:])

    positions = []
    for dimension, index in given.items():
        size = shape[dimension]
        if 0 not in walked and not is_mask:
            index, _ = checked(index, size, IndexError, out_of_bounds(dimension, size), wraps=True)
        positions.append((spread(index.builder.broadcast(index, block), walked, first), size))

    def indexer(*at: Size) -> list[Size]:
        plain, read = iter((*at[:first], *at[first + len(block) : len(walked)])), iter(at[len(walked) :])
        return [next(read if dimension in given else plain) for dimension in range(len(shape))]

    return Subscript(walked, positions, indexer)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(b: Builder, out: Ref, x: Array, indices: Sequence[Array | None]) -> Array:
    result = b.gather(x, *subscript(x.shape, indices))
    require_shape(result, out.shape)
    return result


@lowers("masked_select")
def masked_select(b: Builder, out: Ref, x: Array, mask: Array) -> Array:
    shape = broadcast_shapes(x.shape, mask.shape, (1,))
    return index(b, out, b.broadcast(x, shape), [b.broadcast(mask, shape)])


def require_shape(x: Array, shape: Shape) -> None:
    """Checks at run time a shape that holds the count of a mask, which no guard can have compared."""
    for counted, size in zip(x.shape, shape, strict=True):
        if counted != size:
            x.builder.bind(size, x.builder.cast(counted, torch.int64))
