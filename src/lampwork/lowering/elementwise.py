"""Arithmetic, comparisons, logic and elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.primitives import HALVES, INTEGERS, PRIMITIVES, widened
from lampwork.lowering.promotion import common_dtype, equals, is_tensor, promote
from lampwork.lowering.table import Declined, lowers

ElementFunction = Callable[..., Array]


def pointwise(*names: str) -> Callable[[ElementFunction], ElementFunction]:
    """Registers a rule whose arguments are all promoted to the result's dtype. Options and `None` are not."""

    def register(formula: ElementFunction) -> ElementFunction:
        @lowers(*names)
        def rule(b: Builder, out: Ref, *arguments: Any) -> Array:
            return formula(*(a if a is None or isinstance(a, str) else promote(b, out.dtype, a)[0] for a in arguments))

        return formula

    return register


def _primitive(primitive: str, *names: str) -> None:
    @pointwise(*names)
    def formula(first: Array, *others: Array) -> Array:
        if first.dtype not in PRIMITIVES[primitive].dtypes:
            raise Declined
        return first.apply(primitive, *others)


for _name in (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "sigmoid", "neg"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("atan2", "hypot", "maximum", "minimum", "abs"),
):
    _primitive(_name, _name)
for _name in ("and", "or", "xor"):
    _primitive(_name, f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar", f"bitwise_{_name}.Scalar_Tensor")
for _name, _dunder in (("left", "__lshift__"), ("right", "__rshift__")):
    _overloads = (f"bitwise_{_name}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
    _primitive(f"shift_{_name}", *_overloads, f"{_dunder}.Tensor", f"{_dunder}.Scalar")
_primitive("not", "bitwise_not")
_primitive("mul", "mul.Tensor", "mul.Scalar")
_primitive("div", "div.Tensor", "div.Scalar")
_primitive("copysign", "copysign.Tensor", "copysign.Scalar")


def _rounding(name: str) -> None:
    pointwise(name)(lambda x: x.apply(name) if x.dtype.is_floating_point else x)


for _name in ("floor", "ceil", "trunc", "round"):
    _rounding(_name)


def like(number: Operand, x: Array) -> Array:
    return x.builder.cast(number, x.dtype)


def is_nan(x: Array) -> Array:
    return x.widen().ne(x.widen())


def is_infinite(x: Array) -> Array:
    return abs(x.widen()).eq(math.inf) if x.dtype.is_floating_point else x.ne(x)


def multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a.apply("fma", b, c) if a.dtype == torch.float32 else a * b + c


# ---- sums


@lowers("add.Tensor", "add.Scalar")
def add(b: Builder, out: Ref, x: Operand, y: Operand, alpha: Operand) -> Array:
    require_representable(b, alpha, widened(out.dtype))
    first, second, scale = promote(b, out.dtype, x, y, alpha)
    return first + second if equals(alpha, 1) else multiply_add(second, scale, first)


@lowers("sub.Tensor", "sub.Scalar")
def sub(b: Builder, out: Ref, x: Operand, y: Operand, alpha: Operand) -> Array:
    require_representable(b, alpha, widened(out.dtype))
    first, second, scale = promote(b, out.dtype, x, y, alpha)
    return first - second if equals(alpha, 1) else multiply_add(second, -scale, first)


@lowers("rsub.Tensor", "rsub.Scalar")
def rsub(b: Builder, out: Ref, x: Operand, y: Operand, alpha: Operand) -> Array:
    return sub(b, out, y, x, alpha)


pointwise("addcmul")(lambda x, y, z, value: x + value * y * z)
pointwise("addcdiv")(lambda x, y, z, value: x + value * y / z)


@pointwise("lerp.Scalar", "lerp.Tensor")
def lerp(start: Array, end: Array, weight: Array) -> Array:
    near = abs(weight) < 0.5
    return multiply_add(near.select(weight, weight - 1), end - start, near.select(start, end))


# ---- division


def _quotient(x: Array, y: Array) -> Array:
    x.builder.check(y.ne(0), RuntimeError, "ZeroDivisionError")
    return x.apply("quotient", y)


def fmod(x: Array, y: Array) -> Array:
    return x - _quotient(x, y) * y if x.dtype in INTEGERS else x.apply("fmod", y)


def _has_other_sign(rest: Array, y: Array) -> Array:
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def remainder(x: Array, y: Array) -> Array:
    rest = fmod(x, y)
    return _has_other_sign(rest, y).select(rest + y, rest)


def floor_divide(x: Array, y: Array) -> Array:
    rest = fmod(x, y)
    borrow = _has_other_sign(rest, y).to(x.dtype)
    if x.dtype in INTEGERS:
        return x.apply("quotient", y) - borrow
    whole = (x - rest) / y - borrow  # a whole number, but for rounding
    below = whole.apply("floor")
    nearest = whole.ne(0).select(below + (whole - below > 0.5).to(x.dtype), like(0, x).apply("copysign", x / y))
    return y.eq(0).select(x / y, nearest)


def _divides(*names: str) -> Callable[[ElementFunction], ElementFunction]:
    def register(formula: ElementFunction) -> ElementFunction:
        @lowers(*names)
        def rule(b: Builder, out: Ref, x: Operand, y: Operand, *options: str | None) -> Operand:
            if out.dtype == torch.bool:
                raise Declined
            if 0 in out.shape:
                return 0  # with nothing to divide, a zero divisor is no error
            return formula(*(b.cast(operand, out.dtype).widen() for operand in (x, y)), *options)

        return formula

    return register


_divides("fmod.Tensor", "fmod.Scalar")(fmod)
_divides("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")(remainder)
_divides("floor_divide", "floor_divide.Scalar")(floor_divide)


@lowers("div.Tensor_mode", "div.Scalar_mode")
def divide(b: Builder, out: Ref, x: Operand, y: Operand, rounding: str | None) -> Operand:
    if 0 in out.shape:
        return 0
    first, second = promote(b, out.dtype, x, y)
    if rounding == "floor":
        return floor_divide(first, second)
    if out.dtype in INTEGERS:
        return _quotient(first, second)
    return (first / second).to(out.dtype).widen().apply("trunc") if rounding else first / second


pointwise("reciprocal")(lambda x: 1 / x)
pointwise("rsqrt")(lambda x: 1 / x.apply("sqrt"))
pointwise("frac")(lambda x: x - x.apply("trunc"))

# ---- powers and logarithms

_POWERS: dict[float, ElementFunction] = {
    0: lambda x: like(1, x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
"""The exponents that eager too has formulas for."""


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(b: Builder, out: Ref, x: Operand, y: Operand) -> Array:
    is_integral = not out.dtype.is_floating_point
    if out.dtype == torch.bool or (is_integral and isinstance(y, int) and y < 0):
        raise Declined
    base, exponent = (b.cast(operand, out.dtype).widen() for operand in (x, y))
    if isinstance(y, int | float) and y in _POWERS and not (out.dtype == torch.float16 and abs(y) == 0.5):
        return _POWERS[y](base)
    if is_integral and not is_tensor(y) and not isinstance(y, int):
        b.check(exponent >= 0, RuntimeError, "Integers to negative integer powers are not allowed.")
    return base.apply("integer_pow" if is_integral else "pow", exponent)


def log_add_exp(x: Array, y: Array) -> Array:
    total = x.apply("maximum", y) + (-abs(x - y)).apply("exp").apply("log1p")
    return (is_infinite(x) & x.eq(y)).select(x, total)


pointwise("logaddexp")(log_add_exp)


@pointwise("logaddexp2")
def log_add_exp2(x: Array, y: Array) -> Array:
    total = x.apply("maximum", y) + (-abs(x - y)).apply("exp2").apply("log1p") * math.log2(math.e)
    return (is_infinite(x) & x.eq(y)).select(x, total)


def _times_logarithm(logarithm: str) -> ElementFunction:
    return lambda x, y: is_nan(y).select(y, x.eq(0).select(0, x * y.apply(logarithm)))


pointwise("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")(_times_logarithm("log"))
pointwise("special_xlog1py", "special_xlog1py.self_scalar", "special_xlog1py.other_scalar")(_times_logarithm("log1p"))
pointwise("special_entr")(lambda x: (x < 0).select(-math.inf, x.eq(0).select(0, -x * x.apply("log"))))
pointwise("sinc")(lambda x: x.eq(0).select(1, (x * math.pi).apply("sin") / (x * math.pi)))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))


@pointwise("logit")
def logit(x: Array, eps: Array | None) -> Array:
    if eps is not None:
        x = (eps < 0).select(x, (x < eps).select(eps, (x > 1 - eps).select(1 - eps, x)))
    return (x / (1 - x)).apply("log")


@lowers("round.decimals")
def round_decimals(b: Builder, out: Ref, x: Array, decimals: int) -> Array:
    if not out.dtype.is_floating_point:
        raise Declined
    scale = 10.0 ** abs(decimals)
    return (x.widen() * scale).apply("round") / scale if decimals >= 0 else (x.widen() / scale).apply("round") * scale


@lowers("nextafter")
def next_after(b: Builder, out: Ref, x: Array, y: Array) -> Array:
    if out.dtype in HALVES:
        raise Declined
    return x.to(out.dtype).apply("nextafter", y.to(out.dtype))


# ---- signs and bounds


@pointwise("sign", "sgn")
def sign(x: Array) -> Array:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


pointwise("fmax")(lambda x, y: is_nan(x).select(y, is_nan(y).select(x, x.apply("maximum", y))))
pointwise("fmin")(lambda x, y: is_nan(x).select(y, is_nan(y).select(x, x.apply("minimum", y))))
pointwise("heaviside")(lambda x, at_zero: x.eq(0).select(at_zero, (x > 0).to(x.dtype)))


@lowers("clamp", "clamp.Tensor")
def clamp(b: Builder, out: Ref, x: Array, least: Operand | None, most: Operand | None) -> Array:
    (result,) = promote(b, out.dtype, x)
    for bound, primitive in ((least, "maximum"), (most, "minimum")):
        if bound is not None:
            if not is_tensor(bound):
                require_representable(b, bound, out.dtype)
            result = result.apply(primitive, *promote(b, out.dtype, bound))
    return result


lowers("clamp_min", "clamp_min.Tensor")(lambda b, out, x, least: clamp(b, out, x, least, None))
lowers("clamp_max", "clamp_max.Tensor")(lambda b, out, x, most: clamp(b, out, x, None, most))


@lowers("nan_to_num")
def nan_to_num(b: Builder, out: Ref, x: Array, nan: float | None, above: float | None, below: float | None) -> Array:
    if not x.dtype.is_floating_point:
        return x
    info, x = torch.finfo(x.dtype), x.widen()
    finite = x.eq(-math.inf).select(info.min if below is None else below, x)
    return is_nan(x).select(
        0 if nan is None else nan, x.eq(math.inf).select(info.max if above is None else above, finite)
    )


@lowers("where.self")
def where(b: Builder, out: Ref, condition: Array, if_true: Array, if_false: Array) -> Array:
    return condition.to(torch.bool).select(if_true.to(out.dtype), if_false.to(out.dtype))


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(b: Builder, out: Ref, x: Array, mask: Array, value: Operand) -> Array:
    require_representable(b, value, out.dtype)
    return mask.to(torch.bool).select(b.cast(value, out.dtype), x)


def require_representable(b: Builder, number: Operand, dtype: torch.dtype) -> None:
    """Eager refuses a number that would overflow. A constant is left to it, and one that varies is checked."""
    if dtype == torch.bool or (isinstance(number, Array) and number.rank):
        return
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if isinstance(number, int | float):
        if not (limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))):
            raise Declined
        return
    kind = number.dtype if isinstance(number, Array) else torch.int64
    if kind != torch.bool and (torch.finfo if kind.is_floating_point else torch.iinfo)(kind).max > limits.max:
        value = b.cast(number, torch.float64)
        fits = (value >= float(limits.min)) & (value <= float(limits.max))
        fits = fits | value.ne(value) | abs(value).eq(math.inf) if dtype.is_floating_point else fits
        b.check(
            fits,
            RuntimeError,
            f"value cannot be converted to type {str(dtype).removeprefix('torch.')} without overflow",
        )


# ---- questions


def _comparison(name: str, compare: ElementFunction) -> None:
    @lowers(f"{name}.Tensor", f"{name}.Scalar")
    def rule(b: Builder, out: Ref, x: Operand, y: Operand) -> Array:
        dtype = common_dtype(x, y)
        return compare(*(b.cast(operand, dtype).to(widened(dtype)) for operand in (x, y)))


for _name in ("eq", "ne"):
    _comparison(_name, getattr(Array, _name))
for _name in ("lt", "le", "gt", "ge"):
    _comparison(_name, getattr(Array, f"__{_name}__"))


def _question(name: str, answer: ElementFunction) -> None:
    lowers(name)(lambda b, out, *tensors: answer(*tensors))


_question("logical_not", lambda x: ~x.to(torch.bool))
_question("logical_and", lambda x, y: x.to(torch.bool) & y.to(torch.bool))
_question("logical_or", lambda x, y: x.to(torch.bool) | y.to(torch.bool))
_question("logical_xor", lambda x, y: x.to(torch.bool) ^ y.to(torch.bool))
_question("isnan", is_nan)
_question("isinf", is_infinite)
_question("isposinf", lambda x: is_infinite(x) & (x.widen() > 0))
_question("isneginf", lambda x: is_infinite(x) & (x.widen() < 0))
_question(
    "signbit", lambda x: (like(1, x.widen()).apply("copysign", x.widen()) if x.dtype.is_floating_point else x) < 0
)
