"""Operators that put values in order. Of equal values, the earlier comes first."""

from __future__ import annotations

from typing import Any

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.sizes import Size, at_most
from lampwork.lowering.elementwise import is_nan
from lampwork.lowering.gathers import take_along, with_an_axis
from lampwork.lowering.promotion import common_dtype
from lampwork.lowering.reductions import fold
from lampwork.lowering.table import Declined, lowers

Pair = tuple[Ref, Ref]
_LONGEST_SEARCHED = 256
"""A search by counting is linear, so longer lists are left to eager's bisection."""


def _order(x: Array, dimension: int, descending: bool = False, wanted: Size = 0) -> Array:
    b = x.builder
    keys = b.transpose(with_an_axis(x), dimension, -1).to(torch.float64 if x.dtype.is_floating_point else torch.int64)
    return b.transpose(b.emit(nodes.Sort(descending, wanted), (keys,), torch.int64, keys.shape), dimension, -1)


def _with_values(out: Pair, x: Array, dimension: int, positions: Array) -> tuple[Array, Array]:
    values = take_along(with_an_axis(x), dimension, positions)
    return x.builder.reshape(values, out[0].shape), x.builder.reshape(positions, out[1].shape)


@lowers("sort")
def sort(b: Builder, out: Pair, x: Array, dimension: int, descending: bool) -> tuple[Array, Array]:
    return _with_values(out, x, dimension, _order(x, dimension, descending))


lowers("sort.stable")(lambda b, out, x, _, dimension, descending: sort(b, out, x, dimension, descending))


@lowers("topk")
def top_k(b: Builder, out: Pair, x: Array, k: Size, dimension: int, largest: bool, _: bool) -> tuple[Array, Array]:
    return _with_values(out, x, dimension, b.narrow(_order(x, dimension, largest, k), dimension, 0, k))


@lowers("kthvalue")
def kth_value(b: Builder, out: Pair, x: Array, k: Size, dimension: int, _: bool) -> tuple[Array, Array]:
    if not (at_most(1, k) and at_most(k, with_an_axis(x).shape[dimension])):
        raise Declined
    return _with_values(out, x, dimension, b.narrow(_order(x, dimension), dimension, k - 1, 1))


@lowers("median.dim")
def median(b: Builder, out: Pair, x: Array, dimension: int, _: bool) -> tuple[Array, Array]:
    x = with_an_axis(x)
    if not at_most(1, x.shape[dimension]):
        raise Declined
    middle = b.narrow(_order(x, dimension), dimension, (x.shape[dimension] - 1) // 2, 1)
    has_nan = fold("maximum", is_nan(x), dimension)
    return _with_values(out, x, dimension, has_nan.select(fold("argmax", x, dimension), middle))


lowers("median")(lambda b, out, x: median(b, (out, out), b.reshape(x, (x.elements,)), 0, False)[0])


@lowers("bucketize.Tensor")
def bucketize(b: Builder, out: Ref, x: Array, boundaries: Array, _: bool, right: bool) -> Array:
    if not at_most(boundaries.shape[-1], _LONGEST_SEARCHED):
        raise Declined
    dtype = common_dtype(x, boundaries)
    values, bounds = b.reshape(x, (*x.shape, 1)).to(dtype).widen(), boundaries.to(dtype).widen()
    is_before = ~(bounds > values) if right else ~(bounds >= values)
    return b.reshape(fold("sum", is_before.to(torch.int64), -1), out.shape)


@lowers("isin.Tensor_Tensor")
def is_in(b: Builder, out: Ref, x: Array, members: Array, _: Any, invert: bool) -> Array:
    if not at_most(members.elements, _LONGEST_SEARCHED):
        raise Declined
    dtype = common_dtype(x, members)
    values, members = b.reshape(x, (*x.shape, 1)), b.reshape(members, (members.elements,))
    found = b.reshape(fold("maximum", values.to(dtype).widen().eq(members.to(dtype).widen()), -1), out.shape)
    return ~found if invert else found
