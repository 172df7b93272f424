"""Sums, extremes, moments, norms and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.nodes import Reduction
from lampwork.ir.sizes import Size, product
from lampwork.lowering.elementwise import is_infinite, is_nan
from lampwork.lowering.gathers import take_along, with_an_axis
from lampwork.lowering.table import Declined, lowers

Dimensions: TypeAlias = Sequence[int] | int | None


def named(x: Array, dimensions: Dimensions) -> list[int]:
    """No dimensions means all of them."""
    listed = [dimensions] if isinstance(dimensions, int) else dimensions
    return sorted({dimension % x.rank for dimension in listed}) if listed and x.rank else list(range(x.rank))


def fold(
    reduction: Reduction, x: Array, dimensions: Dimensions, dtype: torch.dtype | None = None, is_wide: bool = False
) -> Array:
    """Keeps the dimensions, with size 1."""
    return x.builder.reduce(reduction, x.widen(), named(x, dimensions), keep=True, dtype=dtype, is_wide=is_wide)


def count(x: Array, dimensions: Dimensions) -> Size:
    return product(x.shape[dimension] for dimension in named(x, dimensions))


def mean(x: Array, dimensions: Dimensions) -> Array:
    return fold("sum", x, dimensions) / count(x, dimensions)


def extreme(reduction: Reduction, x: Array, dimensions: Dimensions) -> Array:
    """A fold that has no answer for nothing."""
    error = IndexError if dimensions or dimensions == 0 or reduction.startswith("arg") else RuntimeError
    x.builder.require_positive(count(x, dimensions), error, "Expected reduction dim to have non-zero size.")
    return fold(reduction, x, dimensions)


def _as(out: Ref, value: Array) -> Array:
    return value.builder.reshape(value, out.shape)


def _all_or_some(name: str, overloads: Sequence[str], formula: Any) -> None:
    """Registers an operator that reduces everything, unless an overload's second argument names dimensions."""
    lowers(name)(lambda b, out, x, *_: _as(out, formula(x, None, out)))
    lowers(*overloads)(lambda b, out, x, dimensions, *_: _as(out, formula(x, dimensions, out)))


_all_or_some("sum", ["sum.dim_IntList"], lambda x, dims, out: fold("sum", x.to(out.dtype), dims))
_all_or_some("prod", ["prod.dim_int"], lambda x, dims, out: fold("product", x.to(out.dtype), dims))
_all_or_some("mean", ["mean.dim"], lambda x, dims, out: mean(x.to(out.dtype), dims))
_all_or_some("max", ["amax"], lambda x, dims, out: extreme("maximum", x, dims))
_all_or_some("min", ["amin"], lambda x, dims, out: extreme("minimum", x, dims))
lowers("argmax")(lambda b, out, x, dimension, _: _as(out, extreme("argmax", x, dimension)))
lowers("argmin")(lambda b, out, x, dimension, _: _as(out, extreme("argmin", x, dimension)))
lowers("nansum")(lambda b, out, x, dims, *_: _as(out, fold("sum", is_nan(x).select(0, x).to(out.dtype), dims)))


@lowers("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(b: Builder, out: Ref, x: Array, dimensions: Dimensions) -> Array:
    return _as(out, fold("sum", x.to(torch.bool).to(torch.int64), dimensions))


def _truth(name: str, reduction: Reduction) -> None:
    def formula(x: Array, dimensions: Dimensions, out: Ref) -> Array:
        return x.to(torch.bool) if dimensions == [] else fold(reduction, x.to(torch.bool), dimensions)

    _all_or_some(name, [f"{name}.dim", f"{name}.dims"], formula)


_truth("any", "maximum")
_truth("all", "minimum")


@lowers("aminmax")
def both_extremes(b: Builder, out: tuple[Ref, Ref], x: Array, dimension: int | None, _: bool) -> tuple[Array, Array]:
    return _as(out[0], extreme("minimum", x, dimension)), _as(out[1], fold("maximum", x, dimension))


def _extreme_with_position(name: str, value: Reduction, position: Reduction) -> None:
    @lowers(name)
    def rule(b: Builder, out: tuple[Ref, Ref], x: Array, dimension: int, _: bool) -> tuple[Array, Array]:
        return _as(out[0], extreme(value, x, dimension)), _as(out[1], fold(position, x, dimension))


_extreme_with_position("max.dim", "maximum", "argmax")
_extreme_with_position("min.dim", "minimum", "argmin")

# ---- moments and norms


def moments(x: Array, dimensions: Dimensions, is_wide: bool = False) -> tuple[Array, Array]:
    """The mean, and in float64 the sum of squared distances from it. Two passes, so that no digits cancel."""
    centre = (fold("sum", x, dimensions, torch.float64, is_wide) / count(x, dimensions)).to(x.widen().dtype)
    return centre, fold("sum_of_squares", x.widen() - centre, dimensions, torch.float64, is_wide)


def _spread(name: str, takes_root: bool) -> None:
    @lowers(f"{name}_mean.correction")
    def with_mean(
        b: Builder, out: Sequence[Ref], x: Array, dimensions: Dimensions, correction: Operand | None, _: bool
    ) -> tuple[Array, Array]:
        centre, squares = moments(x, dimensions, is_wide=True)  # a deviation may fit where its square does not
        lost = b.cast(1 if correction is None else correction, torch.float64)
        variance = squares / (b.cast(count(x, dimensions), torch.float64) - lost).apply("maximum", 0)
        return _as(out[0], variance.apply("sqrt") if takes_root else variance), _as(out[0], centre)

    lowers(f"{name}.correction")(lambda b, out, *arguments: with_mean(b, [out], *arguments)[0])


_spread("var", takes_root=False)
_spread("std", takes_root=True)


def norm(x: Array, order: float, dimensions: Dimensions) -> Array:
    x = x.widen()
    if order == 2:
        return fold("sum_of_squares", x, dimensions).apply("sqrt")
    if order in (0, 1):
        return fold("sum", abs(x) if order else x.ne(0).to(x.dtype), dimensions)
    if math.isinf(order):
        return fold("maximum" if order > 0 else "minimum", abs(x), dimensions)
    return fold("sum", abs(x).apply("pow", order), dimensions).apply("pow", 1 / order)


@lowers("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "norm.Scalar")
def vector_norm(b: Builder, out: Ref, x: Array, order: Operand | None, dimensions: Dimensions = None, *_: Any) -> Array:
    if not isinstance(order, int | float | None) or 0 in x.shape:
        raise Declined
    return _as(out, norm(x.to(out.dtype), 2 if order is None else order, dimensions))


@lowers("_cdist_forward")
def distances(b: Builder, out: Ref, x: Array, y: Array, order: float, _: int | None) -> Array:
    rows = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])).widen()
    columns = b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])).widen()
    return _as(out, norm(rows - columns, order, -1)) if x.shape[-1] != 0 else b.cast(0, out.dtype)


@lowers("logsumexp")
def log_sum_exp(b: Builder, out: Ref, x: Array, dimensions: Dimensions, _: bool) -> Array:
    x = x.to(out.dtype).widen()
    largest = fold("maximum", x, dimensions)
    shift = is_infinite(largest).select(0, largest)
    return _as(out, fold("sum", (x - shift).apply("exp"), dimensions).apply("log") + shift)


# ---- scans


def scan(primitive: str, x: Array, dimension: int) -> Array:
    b, rows = x.builder, x.builder.transpose(with_an_axis(x), dimension, -1)
    scanned = b.emit(nodes.Scan(primitive), (rows,), x.dtype, rows.shape)
    return b.reshape(b.transpose(scanned, dimension, -1), x.shape)


def _cumulative(name: str, primitive: str) -> None:
    @lowers(name)
    def rule(b: Builder, out: Ref, x: Array, dimension: int, _: Any) -> Array:
        x = x.to(out.dtype)  # eager keeps the running total of float32 in float64, and of halves in float32
        x = x.to(torch.float64) if x.dtype == torch.float32 else x.widen()
        starts_from_zero = primitive == "add" and x.dtype.is_floating_point  # so no total is a negative zero
        return scan(primitive, x + 0 if starts_from_zero else x, dimension)


_cumulative("cumsum", "add")
_cumulative("cumprod", "mul")


def _running_extreme(name: str, primitive: str) -> None:
    @lowers(name)
    def rule(b: Builder, out: tuple[Ref, Ref], x: Array, dimension: int) -> tuple[Array, Array]:
        x = with_an_axis(x).widen()
        is_record = x.eq(scan(primitive, x, dimension)) | is_nan(x)
        positions = scan("maximum", is_record.select(b.iota(x.shape, lambda *at: at[dimension]), 0), dimension)
        return _as(out[0], take_along(x, dimension, positions)), _as(out[1], positions)


_running_extreme("cummax", "maximum")
_running_extreme("cummin", "minimum")
