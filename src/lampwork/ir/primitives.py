"""The elementwise primitives: what each accepts, and the torch function that says what it means.

Half-precision values are only moved and cast. Arithmetic on them is written in float32, as eager computes it.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = frozenset({torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
COMPUTED = NUMBERS | {torch.bool}
TUNED = HALVES | {torch.float32}
"""What matmul, convolution and attention take."""
NATIVE = COMPUTED | HALVES
"""Other dtypes pass only from one host call to the next."""


@dataclass(frozen=True)
class Primitive:
    reference: Callable[..., torch.Tensor]
    arity: int
    dtypes: frozenset[torch.dtype]
    predicate: bool = False
    costly: bool = False
    """Whether storing a result is cheaper than computing it twice."""


def _unless_zero(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Integer division is total: a `Check` beside it raises eager's error."""

    def total(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
        trivial = (divisor == 0) | (divisor.long() == -1)
        safe = divide(dividend, divisor.masked_fill(trivial, 1))
        return torch.where(trivial, safe * divisor, safe)

    return total


_ROUNDING = ("floor", "ceil", "trunc", "round")
_TRANSCENDENTAL = (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_TRANSCENDENTAL_OF_TWO = ("pow", "atan2", "hypot", "fmod", "nextafter")
_COMPARISONS = ("eq", "ne", "lt", "le")

PRIMITIVES: dict[str, Primitive] = {
    "copy": Primitive(torch.clone, 1, NATIVE),
    "cast": Primitive(torch.Tensor.to, 1, NATIVE),
    "bitcast": Primitive(torch.Tensor.view, 1, NUMBERS),
    "select": Primitive(torch.where, 3, NATIVE),
    "add": Primitive(torch.add, 2, COMPUTED),
    "sub": Primitive(torch.sub, 2, NUMBERS),
    "mul": Primitive(torch.mul, 2, COMPUTED),
    "div": Primitive(torch.div, 2, FLOATS),
    "fma": Primitive(lambda a, b, c: (a.double() * b.double() + c.double()).to(a.dtype), 3, FLOATS),
    "neg": Primitive(torch.neg, 1, NUMBERS),
    "abs": Primitive(torch.abs, 1, NUMBERS),
    "maximum": Primitive(torch.maximum, 2, COMPUTED),
    "minimum": Primitive(torch.minimum, 2, COMPUTED),
    "copysign": Primitive(torch.copysign, 2, FLOATS),
    "quotient": Primitive(_unless_zero(lambda a, b: torch.div(a, b, rounding_mode="trunc")), 2, INTEGERS, costly=True),
    "integer_pow": Primitive(torch.pow, 2, INTEGERS, costly=True),
    "and": Primitive(torch.bitwise_and, 2, BITS),
    "or": Primitive(torch.bitwise_or, 2, BITS),
    "xor": Primitive(torch.bitwise_xor, 2, BITS),
    "not": Primitive(torch.bitwise_not, 1, BITS),
    "shift_left": Primitive(torch.bitwise_left_shift, 2, INTEGERS),
    "shift_right": Primitive(torch.bitwise_right_shift, 2, INTEGERS),
    **{name: Primitive(getattr(torch, name), 2, COMPUTED, predicate=True) for name in _COMPARISONS},
    **{name: Primitive(getattr(torch, name), 1, FLOATS) for name in _ROUNDING},
    **{name: Primitive(getattr(torch, name), 1, FLOATS, costly=True) for name in _TRANSCENDENTAL},
    **{name: Primitive(getattr(torch, name), 2, FLOATS, costly=True) for name in _TRANSCENDENTAL_OF_TWO},
}

CONVERSIONS = ("cast", "bitcast")
"""The primitives whose reference also takes the result's dtype."""


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in HALVES else dtype


def convert_number(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """Rounds or wraps a Python number, as a cast of it would."""
    if dtype == torch.bool:
        return bool(number)
    if dtype in INTEGERS:
        bits = dtype.itemsize * 8
        least = -(1 << bits - 1) if dtype.is_signed else 0
        return (int(number) - least) % (1 << bits) + least
    if dtype == torch.float64:
        return float(number)
    single = ctypes.c_float(number).value
    if dtype == torch.float32 or not math.isfinite(single):
        return single
    info = torch.finfo(dtype)
    spacing = info.eps * max(2.0 ** (math.frexp(single)[1] - 1), info.smallest_normal)
    rounded = round(abs(single) / spacing) * spacing
    return math.copysign(math.inf if rounded > info.max else rounded, single)
