"""Coordinates, and the strides that turn them into addresses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from lampwork.ir.sizes import (
    Atom,
    Axis,
    Shape,
    Size,
    axes_of,
    dot,
    estimate,
    maximum,
    product,
    stride_along,
    substitute,
)

_CACHED_SHAPES = 1 << 14

LONGEST_INDEX = 600
"""Each reshape that does not cancel can double the length of an index. Past this, a copy is made instead."""

Index = tuple[Size, ...]
"""One coordinate for each axis of a tensor."""


@lru_cache(_CACHED_SHAPES)
def axes(shape: Shape, first: int = 0) -> tuple[Axis, ...]:
    return tuple(Axis(first + number, extent) for number, extent in enumerate(shape))


@lru_cache(_CACHED_SHAPES)
def coordinates(shape: Shape, first: int = 0) -> Index:
    """The index that names every element of a shape. An axis of size 1 needs no variable."""
    return tuple(0 if axis.extent == 1 else axis.expr for axis in axes(shape, first))


@lru_cache(_CACHED_SHAPES)
def compose(index: Index, at: Index) -> Index:
    """Evaluates an index, putting `at[n]` for its axis number n."""
    table: dict[Atom, Size] = {axis: at[axis.number] for size in index for axis in sorted(axes_of(size))}
    return tuple(substitute(size, table) for size in index)


@lru_cache(_CACHED_SHAPES)
def dense_strides(shape: Shape, order: tuple[int, ...] | None = None) -> Shape:
    """Strides that leave no gap, with the dimensions of `order` from outermost to innermost. Row-major by default."""
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for dimension in reversed(range(len(shape)) if order is None else order):
        strides[dimension] = stride
        stride = stride * shape[dimension]
    return tuple(strides)


def memory_order(strides: Shape) -> tuple[int, ...]:
    """Dimensions from outermost to innermost, at the sizes that were traced."""
    return tuple(sorted(range(len(strides)), key=lambda dimension: -abs(estimate(strides[dimension]))))


@lru_cache(_CACHED_SHAPES)
def dense_order(shape: Shape, strides: Shape) -> tuple[int, ...] | None:
    """The order for which these are `dense_strides`, if they have neither gap nor overlap."""
    if 0 in shape:
        return memory_order(strides)
    order = [dimension for dimension, size in enumerate(shape) if size == 1]
    inner: list[int] = []
    while len(order) + len(inner) < len(shape):
        # Torch counts a size of 0 as 1 in strides. A tensor for which that matters has no elements.
        dense = (product(shape[d] for d in inner), product(maximum(shape[d], 1) for d in inner))
        found = [d for d in range(len(shape)) if strides[d] in dense and d not in order and d not in inner]
        if not found:
            return None
        inner.append(found[0])
    return (*order, *reversed(inner))


def span(shape: Shape, strides: Shape) -> Size:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + dot([size - 1 for size in shape], strides)


def flatten(index: Index, shape: Shape) -> Size:
    return dot(index, dense_strides(shape))


@lru_cache(_CACHED_SHAPES)
def unflatten(address: Size, shape: Shape, order: tuple[int, ...] | None = None) -> Index:
    """The index of the element at an address, in a tensor with `dense_strides(shape, order)`."""
    index: list[Size] = [0] * len(shape)
    moving = [dimension for dimension in (range(len(shape)) if order is None else order) if shape[dimension] != 1]
    if 0 in shape or not moving:
        return tuple(index)
    for dimension in reversed(moving[1:]):
        index[dimension] = address % shape[dimension]
        address = address // shape[dimension]
    index[moving[0]] = address
    return tuple(index)


def as_strides(address: Size, over: Sequence[Axis]) -> tuple[Shape, Size] | None:
    """The strides and offset that give an address, if any do."""
    strides = []
    for axis in over:
        stride = stride_along(address, axis)
        if stride is None:
            return None
        strides.append(stride)
    return tuple(strides), address - dot([axis.expr for axis in over], strides)
