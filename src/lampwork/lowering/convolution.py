"""Convolution, its transpose and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import Shape, Size, at_most, estimate, product
from lampwork.lowering.linear import matmul
from lampwork.lowering.movement import flip
from lampwork.lowering.reductions import fold
from lampwork.lowering.table import Declined, lowers
from lampwork.lowering.windows import Windows

_LONG_ENOUGH_TO_SUM = 512
"""From this many positions on, a weight gradient is summed image by image rather than from one joined copy."""


def convolve(x: Array, weight: Array, windows: Windows, groups: Size, counts: Shape) -> Array:
    b, shape = x.builder, (x.shape[0], weight.shape[0], *counts)
    if x.dtype not in TUNED:
        by_group = b.reshape(weight, (groups, weight.shape[0] // groups, product(weight.shape[1:])))
        return b.reshape(matmul(by_group, _patches(x, windows, groups, counts)), shape)

    def in_3d(sizes: Shape, unused: int = 1) -> Shape:
        return (*[unused] * (3 - windows.rank), *sizes)

    operands = [b.reshape(one, (*one.shape[:2], *in_3d(one.shape[2:]))) for one in (x, weight)]
    node = nodes.Convolution(in_3d(windows.stride), in_3d(windows.padding, 0), in_3d(windows.dilation), groups)
    return b.reshape(b.emit(node, operands, torch.float32, (*shape[:2], *in_3d(counts))), shape)


def _patches(x: Array, windows: Windows, groups: Size, counts: Shape) -> Array:
    """The windows of an image, as (batch, group, channel and place in the window, window)."""
    depth = x.shape[1] // groups * product(windows.size)
    return x.builder.reshape(windows.unfold(x, counts), (x.shape[0], groups, depth, product(counts)))


def convolve_transposed(x: Array, weight: Array, windows: Windows, groups: Size, extents: Shape) -> Array:
    b, (batch, channels), each = x.builder, x.shape[:2], weight.shape[1]
    by_group = b.transpose(b.reshape(weight, (groups, channels // groups, *weight.shape[1:])), 1, 2)
    margins = tuple(
        gap * (size - 1) - m for size, m, gap in zip(windows.size, windows.padding, windows.dilation, strict=True)
    )
    turned = Windows(windows.size, windows.stride, margins, windows.dilation)
    if set(windows.stride) == {1} and all(at_most(0, m) for m in margins) and turned.counts(x.shape[2:]) == extents:
        swapped = b.reshape(by_group, (groups * each, channels // groups, *windows.size))
        return convolve(x, flip(b, None, swapped, range(2, weight.rank)), turned, groups, extents)

    # A product gives what each input adds to its window, which spares multiplying by the zeros between strides.
    depth = each * product(windows.size)
    spread = b.transpose(b.reshape(weight, (groups, channels // groups, depth)))
    patches = matmul(spread, b.reshape(x, (batch, groups, channels // groups, product(x.shape[2:]))))
    patches = b.reshape(patches, (batch, groups * each, *windows.size, *x.shape[2:]))
    return windows.fold(patches, (batch, groups * each, *extents))


def weight_gradient(x: Array, grad: Array, windows: Windows, groups: Size, shape: Shape) -> Array:
    b, counts = x.builder, grad.shape[2:]
    if shape[1] == 1 and shape[0] == groups:
        spread = b.reshape(grad, (*grad.shape[:2], *[1] * windows.rank, *counts))
        terms = windows.unfold(x, counts).widen() * spread.widen()
        return b.reshape(fold("sum", terms, [0, *range(-windows.rank, 0)]), shape)
    if product(windows.size) != 1 and shape[0] != groups and x.dtype in TUNED:
        return _correlate(x, grad, windows, groups, shape)
    patches = _patches(x, windows, groups, counts)
    grads = b.reshape(grad, (grad.shape[0], groups, shape[0] // groups, product(counts)))
    if estimate(product(counts)) >= _LONG_ENOUGH_TO_SUM:
        return b.reshape(fold("sum", matmul(grads, b.transpose(patches)), 0), shape)
    grads, patches = (
        b.reshape(b.permute(one, (1, 2, 0, 3)), (groups, one.shape[2], one.shape[0] * one.shape[3]))
        for one in (grads, patches)
    )
    return b.reshape(matmul(grads, b.transpose(patches)), shape)


def _correlate(x: Array, grad: Array, windows: Windows, groups: Size, shape: Shape) -> Array:
    """A weight's gradient is a convolution too, in which each channel of `x` is an image and `grad` has the filters.

    The batch gives the channels. So the patches are packed a block at a time, and are never all in memory.
    """
    b, (batch, _, *counts), (filters, channels) = x.builder, grad.shape, shape[:2]
    pixels = range(3, 3 + windows.rank)
    exchanged = Windows(tuple(counts), windows.dilation, windows.padding, windows.stride)
    by_group = b.reshape(x, (batch, groups, channels, *x.shape[2:]))
    if estimate(product(counts)) >= _LONG_ENOUGH_TO_SUM:
        images = b.reshape(b.permute(by_group, (2, 0, 1, *pixels)), (channels, batch * groups, *x.shape[2:]))
        each = convolve(images, b.reshape(grad, (batch * filters, 1, *counts)), exchanged, batch * groups, shape[2:])
        terms = b.permute(b.reshape(each, (channels, batch, filters, *shape[2:])), (1, 2, 0, *pixels))
        return b.reshape(fold("sum", terms, 0), shape)
    images = b.reshape(b.permute(by_group, (2, 1, 0, *pixels)), (channels, groups * batch, *x.shape[2:]))
    joined = b.overwrite(b.empty(grad.dtype, (filters, batch, *counts)), b.transpose(grad, 0, 1))  # each is one run
    return b.transpose(convolve(images, joined, exchanged, groups, shape[2:]), 0, 1)


def _require_usual(x: Array, weight: Array, bias: Array | None = None) -> None:
    if (
        x.dtype != weight.dtype
        or (bias and bias.dtype != x.dtype)
        or x.rank != weight.rank
        or 0 in x.shape + weight.shape
    ):
        raise Declined


@lowers("convolution", "_convolution")
def convolution(b: Builder, out: Ref, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, _, groups = options[:6]
    _require_usual(x, weight, bias)
    windows = Windows.of(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    result = (convolve_transposed if transposed else convolve)(x, weight, windows, groups, out.shape[2:])
    return result if bias is None else result + b.reshape(bias, (*bias.shape, *[1] * windows.rank)).widen()


@lowers("convolution_backward")
def convolution_backward(
    b: Builder, out: Sequence[Ref | None], grad: Array, x: Array, weight: Array, *options: Any
) -> Any:
    _, stride, padding, dilation, transposed, _, groups, _ = options
    _require_usual(x, weight)
    windows = Windows.of(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    image, response = (grad, x) if transposed else (x, grad)
    return (
        out[0] and (convolve if transposed else convolve_transposed)(grad, weight, windows, groups, x.shape[2:]),
        out[1] and weight_gradient(image, response, windows, groups, weight.shape),
        out[2] and b.reduce("sum", grad.widen(), [0, *range(2, grad.rank)]),
    )


@lowers("im2col")
def image_to_columns(
    b: Builder, out: Ref, x: Array, size: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> Array:
    windows = Windows.of(2, size, stride, padding, dilation)
    return b.reshape(windows.unfold(x, windows.counts(x.shape[-2:])), out.shape)


@lowers("col2im")
def columns_to_image(
    b: Builder, out: Ref, x: Array, _: Shape, size: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> Array:
    windows = Windows.of(2, size, stride, padding, dilation)
    return windows.fold(b.reshape(x, (*out.shape[:-2], *windows.size, *windows.counts(out.shape[-2:]))), out.shape)
