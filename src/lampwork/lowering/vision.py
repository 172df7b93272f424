"""Operators that read an image at places which are data, and torchvision's for detection."""

from __future__ import annotations

import functools
import itertools
import operator

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.primitives import FLOATS
from lampwork.ir.sizes import Size, maximum, product
from lampwork.lowering.elementwise import is_nan
from lampwork.lowering.gathers import checked, take_slices, true_places
from lampwork.lowering.movement import place
from lampwork.lowering.table import Declined, lowers, lowers_if_defined

_LINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)
_EMPTY = "an image to sample from has no pixels"


def _column(x: Array, number: int) -> Array:
    return x.builder.view(x, x.shape[:-1], lambda *at: (*at, number))


# ---- sampling a volume. An image is sampled by torch's own decomposition


def _coordinate(normalised: Array, size: Size, padding: int, aligns_corners: bool) -> Array:
    b, last = normalised.builder, normalised.builder.cast(size - 1, normalised.dtype)
    x = (normalised + 1) / 2 * last if aligns_corners else ((normalised + 1) * size - 1) / 2
    if padding == _REFLECTION:
        start, span = (0.0, last) if aligns_corners else (-0.5, b.cast(size, x.dtype))
        distance = abs(x - start)
        extra, is_flipped = distance.apply("fmod", span), (distance / span).apply("floor").apply("fmod", 2).ne(0)
        x = span.eq(0).select(0, is_flipped.select(span - extra, extra) + start)
    return x if padding == _ZEROS else is_nan(x).select(0, x.clamp(0, last))


@lowers("grid_sampler_3d")
def sample_volume(b: Builder, out: Ref, x: Array, grid: Array, mode: int, padding: int, aligns_corners: bool) -> Array:
    if mode not in (_LINEAR, _NEAREST) or x.dtype != grid.dtype:
        raise Declined
    b.require_positive(product(x.shape[2:]), RuntimeError, _EMPTY)
    grid = b.reshape(grid.widen(), (grid.shape[0], 1, *grid.shape[1:]))
    neighbours = []
    for number, size in enumerate(x.shape[2:]):
        at = _coordinate(_column(grid, 2 - number), size, padding, aligns_corners)
        below = at.apply("round" if mode == _NEAREST else "floor")
        sides = [(below, 1)] if mode == _NEAREST else [(below, below + 1 - at), (below + 1, at - below)]
        neighbours.append([(one, (one >= 0) & (one < size), weight) for one, weight in sides])
    terms = []
    for corner in itertools.product(*neighbours):
        places, insides, weights = zip(*corner, strict=True)
        positions = [
            (inside.select(one, 0), size) for one, inside, size in zip(places, insides, x.shape[2:], strict=True)
        ]
        values = b.gather(x, out.shape, positions, lambda *at: (*at[:2], *at[-3:])).widen()
        terms.append(
            functools.reduce(operator.and_, insides).select(values * functools.reduce(operator.mul, weights), 0)
        )
    total: Array = functools.reduce(operator.add, terms)
    return total


# ---- detection


@lowers_if_defined("torchvision::nms")
def suppress(b: Builder, out: Ref, boxes: Array, scores: Array, threshold: float) -> Array:
    if boxes.dtype not in FLOATS or boxes.dtype != scores.dtype:
        raise Declined
    count = boxes.shape[0]
    order = b.emit(
        nodes.Sort(descending=True), [b.broadcast(scores, (count,)).to(torch.float64)], torch.int64, (count,)
    )
    left, top, right, bottom = (b.copy(take_slices(_column(boxes, number), 0, order)) for number in range(4))
    columns = left, top, right, bottom, (right - left) * (bottom - top)

    alive = [b.full(True, torch.bool, (count,))]
    with b.loop(count, alive) as best, b.loop(b.count(b.narrow(alive[0], 0, best, 1), hint=1), alive):
        own, others = (
            [b.narrow(one, 0, *span) for one in columns] for span in ((best, 1), (best + 1, count - best - 1))
        )
        width, height = (
            (own[n + 2].apply("minimum", others[n + 2]) - own[n].apply("maximum", others[n])).apply("maximum", 0)
            for n in range(2)
        )
        overlap = (width * height / (own[4] + others[4] - width * height)).to(torch.float64)
        alive[0] = b.scatter(alive[0], ~(overlap > threshold), lambda at: (best + 1 + at,), combine="and")
    (kept,) = true_places(alive[0])
    b.bind(out.shape[0], b.cast(kept.shape[0], torch.int64))
    return take_slices(order, 0, kept)


def _samples(start: Array, extent: Array, bins: Size, count: Size, size: Size) -> tuple[Array, Array]:
    """Along one axis, for each bin, sample and side: the pixel, and its weight."""
    b, shape = start.builder, (bins, count, 2)
    number, sample, side = (b.iota(shape, lambda *at, axis=axis: at[axis]) for axis in range(3))
    at = start + number.to(start.dtype) * (extent / bins) + (sample.to(start.dtype) + 0.5) * (extent / bins) / count
    is_inside = (at >= -1) & (at <= size)
    at = is_inside.select(at, 0).clamp(0, size - 1)
    share = at - at.apply("floor")
    pixel = (at.to(torch.int64) + side).apply("minimum", size - 1)
    return is_inside.select(pixel, 0), is_inside.select(side.eq(0).select(1 - share, share), 0)


@lowers_if_defined("torchvision::roi_align")
def align_regions(
    b: Builder, out: Ref, x: Array, regions: Array, scale: float, _: Size, __: Size, ratio: int, is_aligned: bool
) -> Array:
    """Each region has its own number of samples, so the regions are a loop."""
    if x.dtype != regions.dtype:
        raise Declined
    b.require_positive(x.shape[2] * x.shape[3], RuntimeError, _EMPTY)
    regions, bins = regions.widen(), out.shape[2:]
    images, _ = checked(_column(regions, 0), x.shape[0], RuntimeError, "a region's batch index is out of range")
    corners = regions * b.cast(scale, regions.dtype) - 0.5 * is_aligned
    starts = [_column(corners, number) for number in (2, 1)]
    extents = [_column(corners, number) - start for number, start in zip((4, 3), starts, strict=True)]
    extents = extents if is_aligned else [one.apply("maximum", 1) for one in extents]
    counts = [(extent / size).apply("ceil").apply("maximum", 0) for extent, size in zip(extents, bins, strict=True)]
    if ratio <= 0:
        b.check(counts[0] * counts[1] < 2**31, RuntimeError, "a region is too large, or is not finite")

    result = [b.empty(out.dtype, out.shape)]
    with b.loop(out.shape[0], result) as region:

        def own(values: Array) -> Array:
            return b.view(values, (), lambda: (region,))

        image, samples = b.count(own(images)), [ratio if ratio > 0 else b.count(own(one), hint=2) for one in counts]
        (rows, row_weights), (columns, column_weights) = (
            _samples(own(starts[n]), own(extents[n]), bins[n], samples[n], x.shape[2 + n]) for n in range(2)
        )
        shape = (*out.shape[1:], samples[0], samples[1], 2, 2)

        def spread(values: Array, axis: int) -> Array:
            return b.view(b.copy(values), shape, lambda *at: at[1 + axis :: 2])

        positions = (spread(rows, 0), x.shape[2]), (spread(columns, 1), x.shape[3])
        pixels = b.gather(x, shape, positions, lambda *at: (image, at[0], *at[-2:])).widen()
        total = b.reduce("sum", pixels * (spread(row_weights, 0) * spread(column_weights, 1)), range(3, 7))
        mean = total / maximum(samples[0] * samples[1], 1)
        result[0] = place(result[0], b.reshape(mean.to(out.dtype), (1, *mean.shape)), (region, 0, 0, 0))
    return result[0]
