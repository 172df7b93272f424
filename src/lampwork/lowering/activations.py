"""Activation functions, and their gradients."""

from __future__ import annotations

import math

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.lowering.elementwise import pointwise
from lampwork.lowering.promotion import promote
from lampwork.lowering.table import lowers

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _tanh_argument(x: Array) -> Array:
    return (x + x * x * x * _GELU_CUBIC) * _GELU_SCALE


@pointwise("gelu")
def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return x * (_tanh_argument(x) * 2).apply("sigmoid")  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


@pointwise("gelu_backward")
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    """It is written in `-x`, so as to share no term with a `gelu` that is computed again beside it.

    A shared term would be stored. It is quicker to compute it in the epilogue of the product that gives `grad`.
    """
    y = -x
    if approximate == "tanh":
        tanh = _tanh_argument(y).apply("tanh")
        slope = (y * y * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE
        return grad * ((1 - tanh) * 0.5 - y * 0.5 * (1 - tanh * tanh) * slope)
    density = (y * y * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return grad * ((1 - (y * math.sqrt(0.5)).apply("erf")) * 0.5 - y * density)


def _softplus(x: Array) -> Array:
    return x.apply("exp").apply("log1p")


pointwise("relu")(lambda x: x.apply("maximum", 0))
pointwise("threshold")(lambda x, threshold, value: (x <= threshold).select(value, x))
pointwise("threshold_backward")(lambda grad, x, threshold: (x <= threshold).select(0, grad))
pointwise("leaky_relu")(lambda x, slope: (x > 0).select(x, x * slope))
pointwise("leaky_relu_backward")(lambda grad, x, slope, _: (x > 0).select(grad, grad * slope))
pointwise("_prelu_kernel")(lambda x, slope: (x > 0).select(x, x * slope))
pointwise("hardtanh")(lambda x, least, most: x.clamp(least, most))
pointwise("hardtanh_backward")(lambda grad, x, least, most: ((x > least) & (x < most)).select(grad, 0))
pointwise("hardsigmoid")(lambda x: (x + 3).clamp(0, 6) / 6)
pointwise("hardsigmoid_backward")(lambda grad, x: (abs(x) < 3).select(grad / 6, 0))
pointwise("hardswish")(lambda x: x * ((x + 3).clamp(0, 6) * (1 / 6)))  # a division would take longer than the rest
pointwise("hardswish_backward")(lambda grad, x: (x <= -3).select(0, (x < 3).select(grad * (x / 3 + 0.5), grad)))
pointwise("silu")(lambda x: x * x.apply("sigmoid"))
pointwise("silu_backward")(lambda grad, x: grad * x.apply("sigmoid") * (x * (1 - x.apply("sigmoid")) + 1))
pointwise("mish")(lambda x: x * _softplus(x).apply("tanh"))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("softplus")(lambda x, beta, threshold: (x * beta > threshold).select(x, _softplus(x * beta) / beta))
pointwise("softplus_backward")(
    lambda grad, x, beta, top: (x * beta > top).select(grad, grad * (x * beta).apply("sigmoid"))
)
pointwise("celu")(lambda x, alpha: (x > 0).select(x, (x / alpha).apply("expm1") * alpha))
pointwise("elu")(lambda x, alpha, scale, inner: (x > 0).select(x * scale, (x * inner).apply("expm1") * (alpha * scale)))
pointwise("native_dropout_backward")(lambda grad, mask, scale: grad * mask * scale)


@pointwise("mish_backward")
def mish_backward(grad: Array, x: Array) -> Array:
    tanh = _softplus(x).apply("tanh")
    return grad * (tanh + x * x.apply("sigmoid") * (1 - tanh * tanh))


@pointwise("elu_backward")
def elu_backward(grad: Array, alpha: Array, scale: Array, inner: Array, is_result: Array, x: Array) -> Array:
    slope = is_result.ne(0).select(x + alpha * scale, alpha * scale * (x * inner).apply("exp"))
    return grad * (x <= 0).select(slope * inner, scale)


def _shrinks(b: Builder, x: Array, limit: Operand) -> tuple[Array, Array, Array]:
    bound = b.cast(limit, x.dtype).widen()
    return x.widen(), bound, abs(x.widen()) <= bound


@lowers("hardshrink")
def hardshrink(b: Builder, out: Ref, x: Array, limit: Operand) -> Array:
    x, _, is_small = _shrinks(b, x, limit)
    return is_small.select(0, x)


@lowers("softshrink")
def softshrink(b: Builder, out: Ref, x: Array, limit: Operand) -> Array:
    x, bound, is_small = _shrinks(b, x, limit)
    return is_small.select(x * 0, x - bound.apply("copysign", x))


@lowers("hardshrink_backward", "softshrink_backward")
def shrink_backward(b: Builder, out: Ref, grad: Array, x: Array, limit: Operand) -> Array:
    return _shrinks(b, x, limit)[2].select(0, grad)


@lowers("log_sigmoid_forward")
def log_sigmoid(b: Builder, out: tuple[Ref, Ref], x: Array) -> tuple[Array, Array]:
    tail = (-abs(x.widen())).apply("exp")
    return x.widen().apply("minimum", 0) - tail.apply("log1p"), tail


pointwise("log_sigmoid_backward")(lambda grad, x, _: grad * (-x).apply("sigmoid"))


@lowers("glu")
def glu(b: Builder, out: Ref, x: Array, dimension: int) -> Array:
    half = out.shape[dimension]
    first, second = promote(b, out.dtype, b.narrow(x, dimension, 0, half), b.narrow(x, dimension, half, half))
    return first * second.apply("sigmoid")
