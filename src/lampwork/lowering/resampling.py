"""Resizing. Each axis is resampled in turn, from a few weighted neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, replaced
from lampwork.ir.primitives import widened
from lampwork.ir.sizes import Shape, Size, divide_exactly
from lampwork.lowering.gathers import spread, take_slices
from lampwork.lowering.table import Declined, lowers

_CUBIC = -0.75
_SMALL_IMAGE = 128
"""Up to this height plus width, eager resizes with the kernel that it has for channels-last images."""


class Tap(NamedTuple):
    positions: Array
    weights: Array | None = None


@dataclass
class _Axis:
    builder: Builder
    dtype: torch.dtype
    """What coordinates are computed in."""
    before: Size
    after: Size
    scale: float | None
    align_corners: bool
    takes_shortcuts: Array
    """Whether eager ignores the scale of an axis that keeps or doubles its length."""

    def size(self, size: Size) -> Array:
        return self.builder.cast(size, torch.int64)

    def steps(self) -> Array:
        return self.builder.iota((self.after,), lambda i: i)

    def ratio(self) -> Array:
        if self.align_corners:
            gaps = self.size(self.after - 1)
            return gaps.eq(0).select(0, self.size(self.before - 1).to(self.dtype) / gaps.to(self.dtype))
        if self.scale is not None and not isinstance(self.scale, float):
            raise Declined
        return (
            self.builder.cast(1 / self.scale, self.dtype)
            if self.scale
            else self.size(self.before).to(self.dtype) / self.after
        )

    def source(self) -> Array:
        steps = self.steps().to(self.dtype)
        return steps * self.ratio() if self.align_corners else (steps + 0.5) * self.ratio() - 0.5

    def inside(self, positions: Array) -> Array:
        return positions.to(torch.int64).clamp(0, self.before - 1)

    def whole_factor(self) -> int | None:
        """A power of two, for which no rounding can make the formulas differ from a plain division."""
        factor = divide_exactly(self.after, self.before)
        is_exact = isinstance(factor, int) and factor & (factor - 1) == 0 and self.scale in (None, factor)
        return factor if is_exact and isinstance(factor, int) else None


def _nearest(axis: _Axis) -> list[Tap]:
    steps = axis.steps()
    positions = axis.inside((steps.to(axis.dtype) * axis.ratio()).to(torch.float32).apply("floor"))
    keeps, doubles = (axis.takes_shortcuts & axis.size(axis.after).eq(axis.before * n) for n in (1, 2))
    return [Tap(keeps.select(steps, doubles.select(steps.apply("shift_right", 1), positions)))]


def _nearest_exact(axis: _Axis) -> list[Tap]:
    return [Tap(axis.inside(((axis.steps().to(axis.dtype) + 0.5) * axis.ratio()).to(torch.float32).apply("floor")))]


def _linear(axis: _Axis) -> list[Tap]:
    keeps = axis.size(axis.after).eq(axis.before)
    source = keeps.select(axis.steps().to(axis.dtype), axis.source().apply("maximum", 0))
    below = axis.inside(source.apply("floor"))
    share = (source - below.to(axis.dtype)).clamp(0, 1)
    return [Tap(below, 1 - share), Tap(keeps.select(below, axis.inside(below + 1)), share)]


def _cubic(axis: _Axis) -> list[Tap]:
    def near(x: Array) -> Array:
        return (x * (_CUBIC + 2) - (_CUBIC + 3)) * x * x + 1

    def far(x: Array) -> Array:
        return ((x * _CUBIC - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    below = axis.source().apply("floor").apply("minimum", axis.before - 1)
    share = (axis.source() - below).clamp(0, 1)
    weights = (far(share + 1), near(share), near(1 - share), far(2 - share))
    return [Tap(axis.inside(below + offset), weight) for offset, weight in enumerate(weights, -1)]


def _resizing(name: str, rank: int, taps: Callable[[_Axis], list[Tap]]) -> None:
    blends = taps in (_linear, _cubic)

    def axes(b: Builder, image: Ref, before: Shape, after: Shape, options: Sequence[Any]) -> list[tuple[int, _Axis]]:
        if blends and not image.dtype.is_floating_point:
            raise Declined
        for size in dict.fromkeys((*before[1:], *after[2:])):
            b.require_positive(size, RuntimeError, "Input and output sizes should be greater than 0")
        dtype = widened(image.dtype) if image.dtype.is_floating_point else torch.float32
        align_corners, scales = (options[0], options[1:]) if blends else (False, options)
        is_channels_last = (b.cast(image.shape[1], torch.int64) > 3) & (rank > 1 and image.strides[1] == 1)
        is_small = (b.cast(sum(after[2:]), torch.int64) <= _SMALL_IMAGE) & (rank == 2)
        shortcuts = is_channels_last | is_small | (image.shape == before != after)
        return [
            (d, _Axis(b, dtype, before[d], after[d], scales[d - 2], align_corners, shortcuts))
            for d in range(2, rank + 2)
        ]

    @lowers(name)
    def forward(b: Builder, out: Ref, x: Array, _: Shape, *options: Any) -> Array:
        for dimension, axis in reversed(axes(b, out, x.shape, out.shape, options)):
            x = _resample(x, dimension, axis, taps, blends)
        return x

    @lowers(f"{name}_backward")
    def backward(b: Builder, out: Ref, grad: Array, _: Shape, __: Shape, *options: Any) -> Array:
        grad = grad.widen()
        for dimension, axis in axes(b, out, out.shape, grad.shape, options):
            grad = _spread_back(grad, dimension, axis, taps(axis))
        return grad

    @lowers(f"{name}.vec")
    def by_size_or_scales(b: Builder, out: Ref, x: Array, size: Shape | None, *options: Any) -> Array:
        return forward(b, out, x, out.shape, *options[:-1], *(options[-1] or [None] * rank))


def _resample(x: Array, dimension: int, axis: _Axis, taps: Callable[[_Axis], list[Tap]], blends: bool) -> Array:
    if not blends and (factor := axis.whole_factor()):
        shape = replaced(x.shape, dimension, axis.after)
        return x.builder.view(x, shape, lambda *at: replaced(at, dimension, at[dimension] // factor))
    terms = [_weighted(take_slices(x, dimension, tap.positions), dimension, tap) for tap in taps(axis)]
    return sum(terms[1:], terms[0])


def _spread_back(grad: Array, dimension: int, axis: _Axis, taps: list[Tap]) -> Array:
    b = grad.builder
    totals = b.full(0, grad.dtype, replaced(grad.shape, dimension, axis.before))
    for tap in taps:
        position = (spread(tap.positions, grad.shape, dimension), axis.before)
        shares = _weighted(grad, dimension, tap)
        totals = b.scatter(totals, shares, lambda *at: replaced(at[:-1], dimension, at[-1]), [position], "add")
    return totals


def _weighted(x: Array, dimension: int, tap: Tap) -> Array:
    return x if tap.weights is None else x.widen() * spread(tap.weights, x.shape, dimension)


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _resizing(f"upsample_nearest{_rank}d", _rank, _nearest)
    _resizing(f"_upsample_nearest_exact{_rank}d", _rank, _nearest_exact)
    _resizing(f"upsample_{_linear_name}{_rank}d", _rank, _linear)
_resizing("upsample_bicubic2d", 2, _cubic)
