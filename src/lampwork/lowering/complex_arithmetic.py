"""Operators on complex tensors. Those that only move or add elements use their real rule on each part."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.lowering import elementwise, factories, gathers, movement, reductions  # noqa: F401 (their rules are used on each part)
from lampwork.lowering.complex_pairs import COMPLEX, Complex
from lampwork.lowering.elementwise import is_nan
from lampwork.lowering.linear import product_of
from lampwork.lowering.promotion import equals
from lampwork.lowering.table import TABLE, Declined, lowers_complex
from lampwork.support.pytorch import aten


def _promoted(b: Builder, out: Ref, *operands: Any) -> list[Complex]:
    return [Complex.of(b, one, out.dtype.to_real()) for one in operands]


def _of_a_part(out: Ref) -> Ref:
    return dataclasses.replace(out, dtype=out.dtype.to_real())


# ---- making, converting and moving


def _by_parts(name: str, *data: int) -> None:
    """`data` are the positions of the arguments that are values, or lists of them, rather than indices or options."""
    rule = TABLE.lowerings[aten.find(name)]

    @lowers_complex(name)
    def on_each_part(b: Builder, out: Ref, *arguments: Any) -> Complex:
        if out.dtype not in COMPLEX:
            raise Declined

        def part(number: int, x: Any) -> Any:
            if isinstance(x, Sequence):
                return [part(number, one) for one in x]
            return tuple(_promoted(b, out, x)[0])[number]

        given = ([part(n, x) if place in data else x for place, x in enumerate(arguments)] for n in range(2))
        return Complex(*(b.cast(rule(b, _of_a_part(out), *one), out.dtype.to_real()) for one in given))


for _name in (
    *("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "neg", "cumsum", "sum", "sum.dim_IntList", "mean"),
    *("mean.dim", "index.Tensor", "index_select", "gather", "embedding", "reflection_pad1d", "reflection_pad2d"),
    *("replication_pad1d", "replication_pad2d", "scalar_tensor"),
):
    _by_parts(_name, 0)
for _name in ("constant_pad_nd", "masked_fill.Scalar", "masked_fill.Tensor"):
    _by_parts(_name, 0, 2)
for _name in ("full", "full_like", "fill.Scalar", "fill.Tensor"):
    _by_parts(_name, 1)
_by_parts("where.self", 1, 2)
_by_parts("new_full", 2)

lowers_complex("empty.memory_format", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(lambda *_: 0)
lowers_complex("zeros", "zeros_like", "new_zeros", "zero")(lambda *_: 0)
lowers_complex("ones", "ones_like", "new_ones")(lambda *_: 1)
lowers_complex("complex")(lambda b, out, real, imag: Complex(*(b.broadcast(one, out.shape) for one in (real, imag))))
lowers_complex("polar")(lambda b, out, size, angle: Complex(size * angle.apply("cos"), size * angle.apply("sin")))
lowers_complex("_conj_physical")(lambda b, out, x: Complex(x.real, -x.imag))


@lowers_complex("clone", "_to_copy", "alias_copy", "detach_copy")
def convert(b: Builder, out: Ref, x: Any, *_: Any) -> Complex | Array:
    if out.dtype in COMPLEX:
        return _promoted(b, out, x)[0]
    if out.dtype != torch.bool:
        raise Declined  # eager warns that it drops the imaginary part
    return x.real.ne(0) | x.imag.ne(0)  # type: ignore[no-any-return]


@lowers_complex("copy_")
def copy(b: Builder, out: Ref, _: Any, source: Any, __: bool) -> Complex | Array:
    if len(getattr(source, "real", source).shape) > len(out.shape):
        raise Declined
    return convert(b, out, source)


# ---- arithmetic


def _formula(function: Callable[..., Complex], *names: str) -> None:
    lowers_complex(*names)(lambda b, out, *operands: function(*_promoted(b, out, *operands)))


def _sum(combine: Callable[[Complex, Complex], Complex], b: Builder, out: Ref, x: Any, y: Any, alpha: Any) -> Complex:
    first, second, factor = _promoted(b, out, x, y, alpha)
    return combine(first, second if not isinstance(alpha, complex) and equals(alpha, 1) else second * factor)


lowers_complex("add.Tensor", "add.Scalar")(functools.partial(_sum, operator.add))
lowers_complex("sub.Tensor", "sub.Scalar")(functools.partial(_sum, operator.sub))
lowers_complex("rsub.Tensor", "rsub.Scalar")(lambda b, out, x, y, alpha: _sum(operator.sub, b, out, y, x, alpha))
_formula(operator.mul, "mul.Tensor", "mul.Scalar")
_formula(operator.truediv, "div.Tensor", "div.Scalar")
lowers_complex("reciprocal")(lambda b, out, x: operator.truediv(*_promoted(b, out, 1, x)))
lowers_complex("abs")(lambda b, out, x: abs(x))
lowers_complex("angle")(lambda b, out, x: x.imag.apply("atan2", x.real))
lowers_complex("isnan")(lambda b, out, x: is_nan(x.real) | is_nan(x.imag))
_formula(lambda z: Complex(*(abs(z).eq(0).select(0, one / abs(z)) for one in z)), "sgn")


def _are_equal(b: Builder, x: Any, y: Any) -> Array:
    dtypes = [one.real.dtype for one in (x, y) if isinstance(one, Complex)]
    dtypes += [one.dtype for one in (x, y) if isinstance(one, Array) and one.dtype.is_floating_point]
    if len(set(dtypes)) != 1 or dtypes[0] not in (torch.float32, torch.float64):
        raise Declined
    first, second = (Complex.of(b, one, dtypes[0]) for one in (x, y))
    return first.real.eq(second.real) & first.imag.eq(second.imag)


lowers_complex("eq.Tensor", "eq.Scalar")(lambda b, out, x, y: _are_equal(b, x, y))
lowers_complex("ne.Tensor", "ne.Scalar")(lambda b, out, x, y: ~_are_equal(b, x, y))


def _exp(z: Complex) -> Complex:
    size = z.real.apply("exp")
    real, imag = size * z.imag.apply("cos"), z.imag.eq(0).select(z.imag, size * z.imag.apply("sin"))
    return Complex(*(z.real.eq(-math.inf).select(0, one) for one in (real, imag)))


def _log(z: Complex) -> Complex:
    return Complex(abs(z).apply("log"), z.imag.apply("atan2", z.real))


def _sqrt(z: Complex) -> Complex:
    """The larger part is found first, so that nothing cancels."""
    larger = (abs(z) / 2 + abs(z.real) / 2).apply("sqrt")
    smaller = larger.eq(0).select(0, abs(z.imag) / (larger * 2))
    real, imag = (z.real >= 0).select(larger, smaller), (z.real >= 0).select(smaller, larger)
    is_infinite = abs(z.imag).eq(math.inf)
    return Complex(is_infinite.select(math.inf, real), is_infinite.select(math.inf, imag).apply("copysign", z.imag))


_formula(_exp, "exp")
_formula(_log, "log")
_formula(_sqrt, "sqrt")


@lowers_complex("pow.Tensor_Scalar")
def power(b: Builder, out: Ref, x: Any, exponent: Any) -> Complex:
    z, one = _promoted(b, out, x, 1)
    special = {0: lambda: one, 1: lambda: z, 2: lambda: z * z, 3: lambda: z * z * z, 0.5: lambda: _sqrt(z)}
    special |= {-1: lambda: one / z, -2: lambda: one / (z * z), -0.5: lambda: one / _sqrt(z)}
    if not isinstance(exponent, int | float) or exponent not in special:
        raise Declined
    return special[exponent]()


@lowers_complex("matmul", "mm", "bmm", "mv", "dot")
def product(b: Builder, out: Ref, left: Any, right: Any) -> Complex:
    if not (isinstance(left, Complex) and isinstance(right, Complex)):
        raise Declined
    (p, q), (r, s) = ([product_of(b, out, one, other) for other in right] for one in left)
    return Complex(p - s, q + r)
