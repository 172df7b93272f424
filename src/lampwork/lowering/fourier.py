"""Fourier transforms, their windows, and the sum of overlapping frames that ends an inverse short-time one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, replaced
from lampwork.ir.primitives import FLOATS
from lampwork.ir.sizes import Size, maximum, minimum, product
from lampwork.lowering.complex_pairs import Complex
from lampwork.lowering.table import Declined, lowers, lowers_complex

_UNSCALED, _BY_ROOT, _BY_COUNT = range(3)


def _along(x: Complex | Array, dimension: int, is_inverse: bool, kept: Size | None = None) -> Complex:
    parts = [x] if isinstance(x, Array) else list(x)
    b, shape = parts[0].builder, parts[0].builder.transpose(parts[0], dimension, -1).shape
    if parts[0].dtype not in FLOATS:
        raise Declined
    b.require_positive(product(shape), RuntimeError, "a Fourier transform has no elements")
    rows, kept = product(shape[:-1]), shape[-1] if kept is None else kept
    operands = [b.reshape(b.transpose(one, dimension, -1), (rows, shape[-1])) for one in parts]
    results = b.append(nodes.Fourier(is_inverse), operands, *(Array(parts[0].dtype, (rows, kept)) for _ in range(2)))
    return Complex(*(b.transpose(b.reshape(one, (*shape[:-1], kept)), dimension, -1) for one in results))


def _scaled(x: Array, sizes: Sequence[Size], normalization: int) -> Array:
    count = x.builder.cast(product(sizes), torch.float64)
    scale = 1 / (count.apply("sqrt") if normalization == _BY_ROOT else count)
    return x if normalization == _UNSCALED else x * scale.to(x.dtype)


@lowers_complex("_fft_c2c")
def transform(
    b: Builder, out: Ref, x: Complex, dimensions: Sequence[int], normalization: int, forward: bool
) -> Complex:
    for dimension in dimensions:
        x = _along(x, dimension, not forward)
    return Complex(*(_scaled(one, [out.shape[d] for d in dimensions], normalization) for one in x))


@lowers_complex("_fft_r2c")
def transform_real(b: Builder, out: Ref, x: Array, dimensions: Sequence[int], normalization: int, _: bool) -> Complex:
    spectrum = _along(x, dimensions[-1], False, out.shape[dimensions[-1]])
    for dimension in dimensions[:-1]:
        spectrum = _along(spectrum, dimension, False)
    return Complex(*(_scaled(one, [x.shape[d] for d in dimensions], normalization) for one in spectrum))


@lowers_complex("_fft_c2r")
def transform_to_real(
    b: Builder, out: Ref, x: Complex, dimensions: Sequence[int], normalization: int, size: Size
) -> Array:
    """The frequencies past the middle mirror those before it. The first and the middle one are real."""
    last = dimensions[-1]
    for dimension in dimensions[:-1]:
        x = _along(x, dimension, True)
    b.require_positive(x.real.shape[last] - size // 2, RuntimeError, "a Fourier transform has too few frequencies")
    real, imag = (
        b.view(one, out.shape, lambda *at: replaced(at, last, minimum(at[last], size - at[last]))) for one in x
    )
    twice = b.iota(out.shape, lambda *at: 2 * at[last])
    imag = (twice.eq(0) | twice.eq(size)).select(0, (twice < size).select(imag, -imag))
    return _scaled(_along(Complex(real, imag), last, True).real, [out.shape[d] for d in dimensions], normalization)


def _window(name: str, shape_of: Callable[..., Array], *overloads: str) -> None:
    """`shape_of` takes how far along the window each element is, from 0 to 1, and the window's own parameters."""

    @lowers(name, *(f"{name}.{one}" for one in ("periodic", *overloads)))
    def window(b: Builder, out: Ref, length: Size, *rest: Any) -> Array:
        is_periodic, *parameters = rest[:-4] or (True,)  # the last four say where the result goes
        span = b.cast(length - (not is_periodic), torch.float64)
        along = b.iota(out.shape, lambda i: i).to(torch.float64) / span
        return b.iota(out.shape, lambda _: length).eq(1).select(1, shape_of(along, *parameters))


def _cosines(along: Array, level: float = 0.54, depth: float = 0.46) -> Array:
    return (along * math.tau).apply("cos") * -depth + level


_window("hamming_window", _cosines, "periodic_alpha", "periodic_alpha_beta")
_window("hann_window", lambda along: _cosines(along, 0.5, 0.5))
_window("blackman_window", lambda along: _cosines(along, 0.42, 0.5) + _cosines(along * 2, 0, -0.08))
_window("bartlett_window", lambda along: -(along * 2 - 1).apply("abs") + 1)


@lowers("unfold_backward")
def overlap_and_add(
    b: Builder, out: Ref, frames: Array, _: Sequence[Size], dimension: int, size: Size, step: Size
) -> Array:
    """Each element gathers from the few frames that cover it, so threads need not take turns."""
    if not out.shape or 0 in frames.shape:
        return b.reduce("sum", frames, [0]) if not out.shape and frames.rank else b.cast(0, out.dtype)
    dimension %= len(out.shape)
    count, shape = frames.shape[dimension], (*out.shape, (size + step - 1) // step)

    def frame(at: Sequence[Size]) -> Size:
        return at[dimension] // step - at[-1]

    def within(at: Sequence[Size]) -> Size:
        return at[dimension] % step + at[-1] * step

    def source(*at: Size) -> Sequence[Size]:
        return *replaced(at[:-1], dimension, minimum(maximum(frame(at), 0), count - 1)), minimum(within(at), size - 1)

    number, place = b.iota(shape, lambda *at: frame(at)), b.iota(shape, lambda *at: within(at))
    covers = (number >= 0) & (number < count) & (place < size)
    return b.reduce("sum", covers.select(b.view(frames, shape, source).widen(), 0), [len(out.shape)])
