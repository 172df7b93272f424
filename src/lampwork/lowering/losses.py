"""Losses, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.sizes import Size
from lampwork.lowering.gathers import checked, take_along
from lampwork.lowering.promotion import promote
from lampwork.lowering.table import lowers

_NONE, _MEAN = 0, 1
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12


def _total(x: Array) -> Array:
    return x.builder.reduce("sum", x, range(x.rank))


def _reduced(losses: Array, reduction: int) -> Array:
    if reduction == _NONE:
        return losses
    return _total(losses) / losses.elements if reduction == _MEAN else _total(losses)


def _loss(name: str, loss: Callable[..., Array], slope: Callable[..., Array]) -> None:
    """Both formulas take the input, the target, and the parameters that follow the reduction."""

    @lowers(name)
    def forward(b: Builder, out: Ref, x: Array, target: Array, reduction: int, *parameters: Operand) -> Array:
        return _reduced(loss(*promote(b, out.dtype, x, target, *parameters)), reduction)

    @lowers(f"{name}_backward")
    def backward(
        b: Builder, out: Ref, grad: Array, x: Array, target: Array, reduction: int, *parameters: Operand
    ) -> Array:
        result = slope(*promote(b, out.dtype, x, target, *parameters)) * grad.to(out.dtype).widen()
        return result / x.elements if reduction == _MEAN else result


def _huber(x: Array, target: Array, delta: Array) -> Array:
    error = abs(x - target)
    return (error < delta).select(error * error * 0.5, delta * (error - delta * 0.5))


def _smooth_l1(x: Array, target: Array, beta: Array) -> Array:
    error = abs(x - target)
    return (error < beta).select(error * error * 0.5 / beta, error - beta * 0.5)


def _smooth_l1_slope(x: Array, target: Array, beta: Array) -> Array:
    error = x - target
    return (error <= -beta).select(-1, (error >= beta).select(1, error / beta))


_loss("mse_loss", lambda x, target: (x - target) * (x - target), lambda x, target: (x - target) * 2)
_loss("huber_loss", _huber, lambda x, target, delta: (x - target).clamp(-delta, delta))
_loss("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_loss(
    "soft_margin_loss",
    lambda x, target: (-x * target).apply("exp").apply("log1p"),
    lambda x, target: -target * (-x * target).apply("sigmoid"),
)


def _weighted(losses: Array, weight: Array | None) -> Array:
    return losses if weight is None else losses * weight.to(losses.dtype)


@lowers("binary_cross_entropy")
def binary_cross_entropy(b: Builder, out: Ref, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    x, target = promote(b, out.dtype, x, b.reshape(target, x.shape))
    for name, values in (("input", x), ("target", target)):
        b.check((values >= 0) & (values <= 1), RuntimeError, f"all elements of {name} should be between 0 and 1")
    if_false, if_true = (log.apply("maximum", _LEAST_LOGARITHM) for log in ((-x).apply("log1p"), x.apply("log")))
    return _reduced(_weighted((target - 1) * if_false - target * if_true, weight), reduction)


@lowers("binary_cross_entropy_backward")
def binary_cross_entropy_backward(b: Builder, out: Ref, grad: Array, x: Array, target: Array, *options: Any) -> Array:
    grad, x, target = promote(b, out.dtype, grad, x, target)
    result = _weighted(grad * (x - target) / ((1 - x) * x).apply("maximum", _LEAST_VARIANCE), options[0])
    return result / x.elements if options[1] == _MEAN else result


@lowers("binary_cross_entropy_with_logits")
def cross_entropy_of_logits(b: Builder, out: Ref, x: Array, target: Array, *options: Any) -> Array:
    weight, positive_weight, reduction = options
    x, target = promote(b, out.dtype, x, target)
    log_sigmoid = x.apply("minimum", 0) - (-abs(x)).apply("exp").apply("log1p")
    if positive_weight is not None:
        log_sigmoid = log_sigmoid * ((positive_weight.to(x.dtype) - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x - log_sigmoid, weight), reduction)


def _targets(x: Array, target: Array, weight: Array | None, ignored: Size) -> tuple[int, Array, Array, Array]:
    """The dimension of the classes, and with size 1 along it: each class, whether it counts, and its weight."""
    b, dimension = x.builder, min(x.rank - 1, 1)
    target = b.reshape(target, (*x.shape[:dimension], 1, *x.shape[dimension + 1 :])).to(torch.int64)
    counts = target.ne(ignored)
    classes, limit = checked(counts.select(target, 0), x.shape[dimension], IndexError, "Target is out of bounds.")
    if weight is None:
        return dimension, classes, counts, counts.to(x.widen().dtype)
    weights = b.gather(b.reshape(weight, (limit,)), classes.shape, [(classes, limit)], lambda *at: at[-1:])
    return dimension, classes, counts, counts.select(weights.widen(), 0)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def negative_log_likelihood(
    b: Builder, out: tuple[Ref, Ref], x: Array, target: Array, *options: Any
) -> tuple[Array, Operand]:
    weight, reduction, ignored = options
    dimension, classes, counts, weights = _targets(x, target, weight, ignored)
    losses = counts.select(-take_along(x, dimension, classes).widen() * weights, 0)
    if reduction == _NONE:
        return b.reshape(losses, out[0].shape), 0 if x.rank > 1 else _total(weights)
    return _total(losses) / _total(weights) if reduction == _MEAN else _total(losses), _total(weights)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def negative_log_likelihood_backward(
    b: Builder, out: Ref, grad: Array, x: Array, target: Array, *options: Any
) -> Array:
    weight, reduction, ignored, total_weight = options
    dimension, classes, counts, weights = _targets(x, target, weight, ignored)
    grad = b.reshape(grad, classes.shape if reduction == _NONE else ()).widen()
    slopes = counts.select(-weights * (grad / total_weight.widen() if reduction == _MEAN else grad), 0)
    return b.iota(x.shape, lambda *at: at[dimension]).eq(classes).select(slopes, 0)
