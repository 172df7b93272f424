"""Operators that add their input up in bins: histograms, and bags of embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.primitives import FLOATS, INTEGERS
from lampwork.ir.sizes import Size, at_most, maximum
from lampwork.lowering.elementwise import is_infinite, is_nan
from lampwork.lowering.gathers import checked, take_slices
from lampwork.lowering.reductions import scan
from lampwork.lowering.table import Declined, lowers

_SUM, _MEAN, _MAXIMUM = range(3)


def _in_bins(values: Array, bins: Array, count: Size, start: Operand = 0, combine: str = "add") -> Array:
    """Combines the values' rows by their bins, in order. The bin `count` takes those that are left out."""
    b = values.builder
    position = b.reshape(bins, (*bins.shape, *[1] * (values.rank - 1))), count + 1
    empty = b.full(start, values.dtype, (count + 1, *values.shape[1:]))
    return b.narrow(b.scatter(empty, values, lambda *at: (at[-1], *at[1:-1]), [position], combine), 0, 0, count)


def _counts(bins: Array, count: Size) -> Array:
    b = bins.builder
    return _in_bins(b.broadcast(b.cast(1, torch.int64), bins.shape), bins, count)


@lowers("histc")
def histogram(b: Builder, out: Ref, x: Array, count: int, least: Operand, most: Operand) -> Array:
    if x.dtype not in FLOATS or not at_most(1, count):
        raise Declined
    x, (first, last) = b.reshape(x, (x.elements,)), (b.cast(bound, torch.float64) for bound in (least, most))
    is_open = first.eq(last) & b.cast(x.elements, torch.int64).ne(0)
    first = is_open.select(b.reduce("minimum", x, [0]).to(torch.float64), first)
    last = is_open.select(b.reduce("maximum", x, [0]).to(torch.float64), last)
    first, last = first - first.eq(last).to(torch.float64), last + first.eq(last).to(torch.float64)
    b.check(~(is_infinite(last - first) | is_nan(last - first)), RuntimeError, "torch.histc: the range is not finite")
    b.check(first < last, RuntimeError, "torch.histc: max must be larger than min")
    first, last = first.to(x.dtype), last.to(x.dtype)
    is_inside = (x >= first) & (x <= last)
    bins = is_inside.select((x - first) * count / (last - first), 0).to(torch.int64).clamp(0, count - 1)
    return _counts(is_inside.select(bins, count), count)


@lowers("bincount")
def bin_count(b: Builder, out: Ref, x: Array, weights: Array | None, least: Size) -> Array:
    if x.dtype not in INTEGERS or x.rank != 1 or not at_most(0, least):
        raise Declined
    x, (count,) = x.to(torch.int64), out.shape
    b.check((x >= 0) & (x < 2**48), RuntimeError, "bincount only supports 1-d non-negative integral inputs.")
    b.bind(count, (b.reduce("maximum", x, [0]) + 1).apply("maximum", least))
    return _counts(x, count) if weights is None else _in_bins(b.broadcast(weights, x.shape).to(out.dtype), x, count)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: Builder, out: Sequence[Ref], table: Array, ids: Array, offsets: Array, _: Any, mode: int, *rest: Any
) -> list[Operand]:
    """The other results are for the backward pass: each id's bag, each bag's size, and where its maxima came from."""
    _, weights, _, padding = rest
    bags = out[0].shape[0]
    if ids.rank != 1 or (weights is not None and mode != _SUM):
        raise Declined
    ids, _ = checked(ids, table.shape[0], RuntimeError, "an index of an embedding bag is out of range")
    bag_of = _bag_of_each(offsets.to(torch.int64), ids.shape[0], bags)
    bins, rows = ids.eq(padding).select(bags, bag_of), take_slices(table, 0, ids).widen()
    sizes, sources = b.reshape(_counts(bins, bags), (bags, 1)), None
    if mode == _MAXIMUM:
        result = sizes.eq(0).select(0, _in_bins(rows, bins, bags, -torch.inf, "maximum"))
        sources = _first_ids(rows.eq(take_slices(result, 0, bins.apply("minimum", bags - 1))), ids, bins, bags)
    else:
        result = _in_bins(rows if weights is None else rows * b.reshape(weights, (*ids.shape, 1)).widen(), bins, bags)
        result = result / sizes.apply("maximum", 1).to(result.dtype) if mode == _MEAN else result
    counted = (
        b.reshape(sizes, (bags,))
        if out[2].shape == (bags,)
        else _counts(bins.eq(bags).select(bags + 1, bins), bags + 1)
    )
    return [result, 0 if out[1].shape == (0,) else bag_of, counted, 0 if sources is None else sources]


def _bag_of_each(offsets: Array, count: Size, bags: Size) -> Array:
    """It is `bags` for what lies past a last offset."""
    b = offsets.builder
    before = b.view(offsets, offsets.shape, lambda bag: (maximum(bag - 1, 0),))
    is_ordered = b.iota(offsets.shape, lambda bag: bag).eq(0).select(offsets.eq(0), before <= offsets)
    b.check(is_ordered & (offsets <= count), RuntimeError, "offsets must rise from 0 to at most the input's length")
    begun = scan("add", _counts(offsets, count), 0)
    return begun.eq(0).select(bags, begun - 1)


def _first_ids(is_chosen: Array, ids: Array, bins: Array, bags: Size) -> Array:
    b, (count,) = ids.builder, ids.shape
    firsts = _in_bins(
        is_chosen.select(b.iota(is_chosen.shape, lambda row, _: row), count), bins, bags, count, "minimum"
    )
    with_a_zero = b.scatter(b.full(0, torch.int64, (count + 1,)), ids, lambda at: (at,))
    return b.gather(with_a_zero, firsts.shape, [(firsts, count + 1)], lambda *at: at[-1:])
