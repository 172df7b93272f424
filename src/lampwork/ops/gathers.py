"""Reads at positions that are data. Each position is checked first, and a bad one raises what eager raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lampwork.compat.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Indexer, Position, broadcast_shapes, replaced
from lampwork.ir.indexing import unflatten
from lampwork.ir.sizes import Shape, Size
from lampwork.ops.table import Declined, lowers


def checked(positions: Array, limit: Size, error: type[Exception], message: str, wraps: bool = False) -> Position:
    """With `wraps`, a negative position counts from the end."""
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
    """For positions that are known to be in range."""
    position = (positions, x.shape[dimension])
    return x.builder.gather(x, positions.shape, [position], lambda *at: replaced(at[:-1], dimension, at[-1]))


def take_slices(x: Array, dimension: int, positions: Array) -> Array:
    """For a list of positions that are known to be in range."""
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


class Subscript(NamedTuple):
    """What `x[i, :, j]` walks over, and where each step leads."""

    shape: Shape
    positions: list[Position]
    indexer: Indexer


def subscript(shape: Shape, indices: Sequence[Array | None]) -> Subscript:
    """The indices broadcast together. Their axes take the place of those that they index, or come first if those are apart."""
    given = {dimension: index for dimension, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Declined
    block = broadcast_shapes(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    others = [size for dimension, size in enumerate(shape) if dimension not in given]
    walked = (*others[:first], *block, *others[first:])

    positions = []
    for dimension, index in given.items():
        size = shape[dimension]
        if 0 not in walked:
            index, _ = checked(index, size, IndexError, out_of_bounds(dimension, size), wraps=True)
        positions.append((spread(index.builder.broadcast(index, block), walked, first), size))

    def indexer(*at: Size) -> list[Size]:
        plain, read = iter((*at[:first], *at[first + len(block) : len(walked)])), iter(at[len(walked) :])
        return [next(read if dimension in given else plain) for dimension in range(len(shape))]

    return Subscript(walked, positions, indexer)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(b: Builder, out: Ref, x: Array, indices: Sequence[Array | None]) -> Array:
    return b.gather(x, *subscript(x.shape, indices))
