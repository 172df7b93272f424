"""A normal form for divisions of sizes by constants, in which chains of windows, strides and padding stay small.

Torch nests them: each "same" convolution mentions the size before it three times, and a padded window partition is a
polynomial in remainders. Here a remainder inside a sum is written `a - k * (a // k)`, and a quotient of a quotient is
one quotient. So a size padded to windows of 7 is `7 * ((s + 6) // 7)`, and five strides of 2 give `(s + 31) // 32`.
"""

from __future__ import annotations

import math
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod


def is_positive_constant(expression: Any) -> bool:
    return isinstance(expression, sympy.Integer) and expression.p > 0


def _terms(expression: Any) -> dict[Any, int]:
    """The coefficient of each product in a sum. That of 1 is the constant."""
    pairs = (term.as_coeff_Mul() for term in sympy.Add.make_args(expression))
    return {product: int(coefficient) for coefficient, product in pairs if coefficient}


def _sum(terms: dict[Any, int]) -> Any:
    return sympy.Add(*(coefficient * product for product, coefficient in terms.items()))


def _is_by_constant(expression: Any, *kinds: type) -> bool:
    return isinstance(expression, kinds) and is_positive_constant(expression.args[1])  # type: ignore[attr-defined]


def without_remainders(expression: Any) -> Any:
    """The same sum, with a quotient in place of each term that is a remainder."""
    if not any(_is_by_constant(product, Mod, PythonMod) for product in _terms(expression)):
        return expression

    def rewrite(term: Any) -> Any:
        if not _is_by_constant(term, Mod, PythonMod):
            return term
        dividend, divisor = without_remainders(term.args[0]), term.args[1]
        return dividend - divisor * quotient(dividend, divisor.p)

    return sympy.Add(*(coefficient * rewrite(product) for product, coefficient in _terms(expression).items()))


def quotient(dividend: Any, divisor: int) -> Any:
    """`dividend // divisor`, for a positive divisor."""
    terms = _terms(without_remainders(dividend))
    whole, constant = divmod(terms.pop(sympy.S.One, 0), divisor)
    outside = whole + _sum({product: n // divisor for product, n in terms.items() if n % divisor == 0})
    if not (inside := {product: n for product, n in terms.items() if n % divisor}):
        return outside
    if all(n < 0 for n in inside.values()):
        return outside - quotient(divisor - 1 - constant - _sum(inside), divisor)
    common = math.gcd(divisor, *inside.values())
    inside, constant, divisor = {x: n // common for x, n in inside.items()}, constant // common, divisor // common
    (first, coefficient), *others = inside.items()
    if coefficient == 1 and not others and _is_by_constant(first, FloorDiv):
        return outside + quotient(first.args[0] + constant * first.args[1], divisor * first.args[1].p)
    return outside + FloorDiv(_sum(inside) + constant, divisor)


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """Where one product has all the factors of another, as when `view` works out a -1. Otherwise None."""
    (n, factors), (m, divisors) = (_factors(one) for one in (dividend, divisor))
    if m <= 0 or n % m or any(factors.get(factor, 0) < power for factor, power in divisors.items()):
        return None
    return sympy.Mul(n // m, *(factor ** (power - divisors.get(factor, 0)) for factor, power in factors.items()))


def _factors(product: Any) -> tuple[int, dict[Any, int]]:
    coefficient, rest = product.as_content_primitive(clear=False) if product.is_Add else product.as_coeff_Mul()
    return int(coefficient), {} if rest is sympy.S.One else dict(rest.as_powers_dict())


def bounds(expression: Any) -> tuple[int, int] | None:
    """The least and the most that a sum can be, if it depends on nothing but remainders."""
    rest, least, most = without_remainders(expression), 0, 0
    while quotients := [one for one in rest.as_coefficients_dict() if _is_by_constant(one, FloorDiv)]:
        # With `r` the remainder, `a // k` is `(a - r) / k`.
        weight, (dividend, divisor) = rest.as_coefficients_dict()[quotients[0]], quotients[0].args
        rest += weight * (dividend / divisor - quotients[0])
        spread = -weight * (divisor - 1) / divisor
        least, most = least + min(spread, 0), most + max(spread, 0)
    return (math.ceil(rest + least), math.floor(rest + most)) if rest.is_Number else None
