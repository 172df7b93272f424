"""Pooling, with fixed windows and with adaptive ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, replaced
from lampwork.ir.indexing import flatten, unflatten
from lampwork.ir.sizes import Shape, Size, divide_exactly, maximum, minimum, product
from lampwork.lowering.elementwise import is_nan
from lampwork.lowering.gathers import checked, take_along
from lampwork.lowering.table import lowers
from lampwork.lowering.windows import Windows


def _places(patches: Array, rank: int) -> range:
    return range(patches.rank - 2 * rank, patches.rank - rank)


def _for_each_place(x: Array, size: Shape) -> Array:
    """Repeats what each window has for every place in it."""
    leading, counts = x.shape[: -len(size)], x.shape[-len(size) :]
    return x.builder.broadcast(x.builder.reshape(x, (*leading, *[1] * len(size), *counts)), (*leading, *size, *counts))


def _largest(patches: Array, size: Shape) -> tuple[Array, Array]:
    """Each window's maximum, and the place that eager finds it at: the first, but of NaNs the last."""
    b, places = patches.builder, _places(patches, len(size))
    values = b.reduce("maximum", patches, places)
    exact = (
        torch.float32
        if patches.dtype == torch.float32 and isinstance(n := product(size), int) and n < 2**24
        else torch.float64
    )
    number = b.iota((*size, *[1] * len(size)), lambda *at: flatten(at[: len(size)], size)).to(exact)
    keys = is_nan(patches).select(-1 - number, patches.eq(_for_each_place(values, size)).select(number, math.inf))
    key = b.reduce("minimum", keys, places)
    return values, (key < 0).select(-1 - key, key).to(torch.int64)


def _lowest(x: Array) -> float:
    return -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min


def _pooling(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(b: Builder, out: tuple[Ref, Ref], x: Array, *geometry: Any) -> tuple[Array, Array]:
        windows, counts = Windows.of(rank, *geometry[:4]), out[0].shape[-rank:]
        values, place = _largest(windows.unfold(x, counts, _lowest(x)).widen(), windows.size)

        def position(*at: Size) -> Size:
            """A window of nothing but the lowest value may have chosen padding; its first real element is meant."""
            padded = windows.padded_index(*unflatten(at[0], windows.size), *at[1:])
            axes = zip(padded, windows.padding, windows.dilation, strict=True)
            return flatten(tuple(maximum(i - m, (i - m) % gap) for i, m, gap in axes), x.shape[-rank:])

        table = b.iota((product(windows.size), *counts), position)
        chosen = [(values.eq(_lowest(x)).select(0, place), table.shape[0])]
        return values, b.gather(table, values.shape, chosen, lambda *at: (at[-1], *at[-1 - rank : -1]))

    @lowers(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def max_pool_backward(b: Builder, out: Ref, grad: Array, x: Array, *rest: Any) -> Array:
        leading, grad = x.shape[:-rank], grad.widen()
        zeros = b.full(0, grad.dtype, (*leading, product(x.shape[-rank:])))
        position = checked(rest[-1], zeros.shape[-1], RuntimeError, "Found an invalid max index")
        return b.reshape(b.scatter(zeros, grad, lambda *at: (*at[: len(leading)], at[-1]), [position], "add"), x.shape)

    def divisors(b: Builder, windows: Windows, extents: Shape, counts: Shape, *options: Any) -> Array:
        _, count_padding, override = options

        def covered(*at: Size) -> Size:
            axes = list(zip(at, windows.size, windows.stride, windows.padding, extents, strict=True))
            if count_padding:
                return product(minimum(size, extent + 2 * m - i * step) for i, size, step, m, extent in axes)
            return product(
                minimum(i * step - m + size, extent) - maximum(i * step - m, 0) for i, size, step, m, extent in axes
            )

        return b.iota(counts, covered) if override is None else b.cast(override, torch.int64)

    @lowers(f"avg_pool{rank}d")
    def average_pool(
        b: Builder, out: Ref, x: Array, size: Shape, stride: Shape, padding: Shape, *options: Any
    ) -> Array:
        windows, counts = Windows.of(rank, size, stride, padding, 1), out.shape[-rank:]
        patches = windows.unfold(x, counts).widen()
        totals = b.reduce("sum", patches, _places(patches, rank))
        divisor = divisors(b, windows, x.shape[-rank:], counts, *options).to(totals.dtype)
        return totals.apply("div" if totals.dtype.is_floating_point else "quotient", divisor)

    @lowers(f"avg_pool{rank}d_backward")
    def average_pool_backward(b: Builder, out: Ref, grad: Array, x: Array, *options: Any) -> Array:
        windows, grad = Windows.of(rank, *options[:3], 1), grad.widen()
        shares = grad / divisors(b, windows, x.shape[-rank:], grad.shape[-rank:], *options[3:]).to(grad.dtype)
        return windows.fold(_for_each_place(shares, windows.size), x.shape)

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_average_pool(b: Builder, out: Ref, x: Array, _: Shape) -> Array:
        windows = _Adaptive(b, x.shape, out.shape[-rank:])
        patches = windows.is_inside().select(b.view(x, windows.shape, windows.index).widen(), 0)
        return b.reduce("sum", patches, _places(patches, rank)) / windows.sizes().to(patches.dtype)

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_pool_backward(b: Builder, out: Ref, grad: Array, x: Array) -> Array:
        windows, grad = _Adaptive(b, x.shape, grad.shape[-rank:]), grad.widen()
        shares = windows.is_inside().select(_for_each_place(grad / windows.sizes().to(grad.dtype), windows.size), 0)
        return b.scatter(b.full(0, grad.dtype, x.shape), shares, windows.index, combine="add")

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(b: Builder, out: tuple[Ref, Ref], x: Array, _: Shape) -> tuple[Array, Array]:
        windows = _Adaptive(b, x.shape, out[0].shape[-rank:])
        values, place = _largest(b.view(x, windows.shape, windows.index).widen(), windows.size)
        table = b.iota(windows.shape, lambda *at: flatten(tuple(windows.index(*at)[-rank:]), x.shape[-rank:]))
        joined = (*x.shape[:-rank], product(windows.size), *windows.counts)
        positions = take_along(b.reshape(table, joined), -1 - rank, b.reshape(place, replaced(joined, -1 - rank, 1)))
        return values, b.reshape(positions, values.shape)


class _Adaptive:
    """Windows of unequal sizes, each stretched to the largest by repeating its last element."""

    def __init__(self, builder: Builder, shape: Shape, counts: Shape) -> None:
        self.builder, self.counts, self.rank = builder, counts, len(counts)
        self.axes = list(zip(shape[-self.rank :], counts, strict=True))
        even = [divide_exactly(extent, count) for extent, count in self.axes]
        self.size = tuple(
            (e + c - 1) // c + 1 if size is None else size for size, (e, c) in zip(even, self.axes, strict=True)
        )
        self.shape = (*shape[: -self.rank], *self.size, *counts)

    def _bounds(self, windows: Sequence[Size]) -> list[tuple[Size, Size]]:
        return [(i * e // c, ((i + 1) * e + c - 1) // c) for i, (e, c) in zip(windows, self.axes, strict=True)]

    def index(self, *at: Size) -> list[Size]:
        places, bounds = at[-2 * self.rank : -self.rank], self._bounds(at[-self.rank :])
        return [
            *at[: -2 * self.rank],
            *(minimum(start + i, end - 1) for i, (start, end) in zip(places, bounds, strict=True)),
        ]

    def is_inside(self) -> Array:
        def overshoot(*at: Size) -> Size:
            bounds = self._bounds(at[self.rank :])
            return sum(maximum(start + i + 1 - end, 0) for i, (start, end) in zip(at, bounds, strict=False))

        return self.builder.iota((*self.size, *self.counts), overshoot).eq(0)

    def sizes(self) -> Array:
        return self.builder.iota(self.counts, lambda *at: product(end - start for start, end in self._bounds(at)))


_pooling(2)
_pooling(3)
