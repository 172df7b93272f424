"""Softmax and the normalisation layers, with their gradients. Fusion makes one kernel of each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.sizes import Size
from lampwork.lowering.memory import WriteTarget
from lampwork.lowering.reductions import Dimensions, count, fold, mean, moments
from lampwork.lowering.table import Declined, lowers

Results: TypeAlias = Sequence[Ref | None]

# ---- softmax


def softmax(x: Array, dimension: int) -> Array:
    powers = (x.widen() - fold("maximum", x, dimension)).apply("exp")
    return powers * (1 / fold("sum", powers, dimension))


def softmax_backward(grad: Array, y: Array, dimension: int) -> Array:
    return y.widen() * (grad.widen() - fold("sum", grad.widen() * y.widen(), dimension))


def safe_softmax(x: Array, dimension: int) -> Array:
    return fold("maximum", x, dimension).eq(-math.inf).select(0, softmax(x, dimension))


lowers("_softmax")(lambda b, out, x, dimension, _: softmax(x, dimension))
lowers("_safe_softmax")(lambda b, out, x, dimension, _: safe_softmax(x.to(out.dtype), dimension))
lowers("_softmax_backward_data")(lambda b, out, grad, y, dimension, _: softmax_backward(grad, y, dimension))


@lowers("_log_softmax")
def log_softmax(b: Builder, out: Ref, x: Array, dimension: int, _: bool) -> Array:
    shifted = x.widen() - fold("maximum", x, dimension)
    return shifted - fold("sum", shifted.apply("exp"), dimension).apply("log")


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, out: Ref, grad: Array, y: Array, dimension: int, _: Any) -> Array:
    return grad.widen() - y.widen().apply("exp") * fold("sum", grad, dimension)


# ---- what the layers share


def _statistics(x: Array, dimensions: Dimensions, eps: Operand) -> tuple[Array, Array, Array]:
    """The mean, the reciprocal of the deviation, and the sum of squares."""
    centre, squares = moments(x, dimensions)
    variance = (squares / count(x, dimensions)).to(centre.dtype)
    return centre, 1 / (variance + x.builder.cast(eps, centre.dtype)).apply("sqrt"), squares


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _through_statistics(grad: Array, normalised: Array, scale: Array, dimensions: Dimensions) -> Array:
    """The gradient of a normalised value with respect to the input, which also moves the mean and the deviation."""
    return (grad - mean(grad, dimensions) - normalised * mean(grad * normalised, dimensions)) * scale


def _by_channel(parameter: Array | None, rank: int) -> Any:
    return parameter and parameter.builder.reshape(parameter, (*parameter.shape, *[1] * (rank - 2)))


def _as(results: Results, *values: Array | None) -> list[Array | None]:
    """Statistics that torch does not keep have no elements."""

    def reshape(out: Ref, value: Array) -> Array:
        return value.builder.empty(out.dtype, out.shape) if 0 in out.shape else value.builder.reshape(value, out.shape)

    return [reshape(out, value) if out and value else None for out, value in zip(results, values, strict=False)]


# ---- layer and group norm


@lowers("native_layer_norm")
def layer_norm(
    b: Builder, out: Results, x: Array, shape: Sequence[Size], weight: Array | None, bias: Array | None, eps: Operand
) -> list[Array | None]:
    if 0 in x.shape:
        raise Declined
    centre, scale, _ = _statistics(x, range(x.rank - len(shape), x.rank), eps)
    return _as(out, _affine((x.widen() - centre) * scale, weight, bias), centre, scale)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder, out: Results, grad: Array, x: Array, shape: Sequence[Size], centre: Array, scale: Array, *rest: Any
) -> list[Array | None]:
    grad, outer = grad.widen(), range(x.rank - len(shape))
    normalised = (x.widen() - centre.widen()) * scale.widen()
    to_input = _through_statistics(_affine(grad, rest[0], None), normalised, scale.widen(), range(len(outer), x.rank))
    return _as(out, to_input, b.reduce("sum", grad * normalised, outer), b.reduce("sum", grad, outer))


def _grouped(x: Array, groups: Size) -> Array:
    return x.builder.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@lowers("native_group_norm")
def group_norm(b: Builder, out: Results, x: Array, weight: Array | None, bias: Array | None, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    if 0 in x.shape:
        raise Declined
    grouped = _grouped(x, groups)
    centre, scale, _ = _statistics(grouped, range(2, grouped.rank), eps)
    normalised = b.reshape((grouped.widen() - centre) * scale, x.shape)
    return _as(out, _affine(normalised, _by_channel(weight, x.rank), _by_channel(bias, x.rank)), centre, scale)


@lowers("native_group_norm_backward")
def group_norm_backward(
    b: Builder, out: Results, grad: Array, x: Array, centre: Array, scale: Array, weight: Array | None, *sizes: Any
) -> list[Array | None]:
    groups, grad, others = sizes[3], grad.widen(), [0, *range(2, x.rank)]
    centre, scale = (b.reshape(one.widen(), (x.shape[0], groups, *[1] * (x.rank - 1))) for one in (centre, scale))
    normalised = (_grouped(x, groups).widen() - centre) * scale
    weighted = _grouped(_affine(grad, _by_channel(weight, x.rank), None), groups)
    to_input = _through_statistics(weighted, normalised, scale, range(2, x.rank + 1))
    return _as(out, to_input, fold("sum", grad * b.reshape(normalised, x.shape), others), fold("sum", grad, others))


# ---- batch norm


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running: Sequence[Array | None],
    training: bool,
    *numbers: Operand,
) -> list[Array | None]:
    """The result, the statistics of the batch, and the next running statistics."""
    b, dtype, others = x.builder, x.widen().dtype, [0, *range(2, x.rank)]
    if 0 in x.shape:
        raise Declined
    momentum, eps = (b.cast(number, dtype) for number in numbers)
    old = [_by_channel(one and one.to(dtype), x.rank) for one in running]
    weight, bias = _by_channel(weight, x.rank), _by_channel(bias, x.rank)
    if not training:
        centre, scale = old[0], 1 / (old[1] + eps).apply("sqrt")
        factor = _affine(scale, weight, None)
        return [x.widen() * factor + _affine(-centre * factor, None, bias), centre, scale, *old]
    centre, scale, squares = _statistics(x, others, eps)
    latest = (centre, (squares / (count(x, others) - 1)).to(dtype))
    new = [before and before * (1 - momentum) + now * momentum for before, now in zip(old, latest, strict=True)]
    return [_affine((x.widen() - centre) * _affine(scale, weight, None), None, bias), centre, scale, *new]


@lowers("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def batch_norm(b: Builder, out: Results, x: Array, weight: Array | None, bias: Array | None, *rest: Any) -> Any:
    running, options = rest[:2], rest[2:]
    results = _batch_norm(x, weight, bias, [r.read() if isinstance(r, WriteTarget) else r for r in running], *options)
    for target, new in zip(running, results[3:], strict=True):
        if isinstance(target, WriteTarget) and new and options[0]:
            target.write(b.reshape(new, target.shape))
    return _as(out, *results)


@lowers("_native_batch_norm_legit_no_training")
def frozen_batch_norm(b: Builder, out: Results, x: Array, weight: Array | None, bias: Array | None, *rest: Any) -> Any:
    return _as(out, *_batch_norm(x, weight, bias, rest[:2], False, *rest[2:]))


@lowers("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(
    b: Builder, out: Results, x: Array, weight: Array | None, bias: Array | None, *rest: Any
) -> Any:
    return _as(out, *_batch_norm(x, weight, bias, (None, None), *rest))


@lowers("native_batch_norm_backward")
def batch_norm_backward(b: Builder, out: Results, grad: Array, x: Array, weight: Array | None, *rest: Any) -> Any:
    running_mean, running_variance, centre, scale, training, eps, _ = rest
    grad, others = grad.widen(), [0, *range(2, x.rank)]
    if not training:
        centre, scale = running_mean, 1 / (running_variance.to(grad.dtype) + b.cast(eps, grad.dtype)).apply("sqrt")
    centre, scale = (_by_channel(one.to(grad.dtype), x.rank) for one in (centre, scale))
    normalised, factor = (x.widen() - centre) * scale, _affine(scale, _by_channel(weight, x.rank), None)
    to_input = _through_statistics(grad, normalised, factor, others) if training else grad * factor
    return _as(out, to_input, fold("sum", grad * normalised, others), fold("sum", grad, others))


@lowers("_weight_norm_interface")
def weight_norm(b: Builder, out: Results, direction: Array, length: Array, dimension: int) -> list[Array | None]:
    others = [other for other in range(direction.rank) if other != dimension % direction.rank]
    norm = b.reduce("sum_of_squares", direction.widen(), others, keep=True).apply("sqrt")
    return _as(out, direction.widen() * (b.reshape(length, norm.shape).widen() / norm), norm)
