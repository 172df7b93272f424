"""Integer expressions, for sizes, strides and indices.

A `Size` is an `int` or an `Expr`: a polynomial over symbols, axes, floor divisions and maxima. Polynomials are kept in
one normal form, so equal expressions compare equal. A remainder is written `a - b * (a // b)`, which makes the
divisions of one reshape cancel against those of the next with no rule of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

_CACHED_EXPRESSIONS = 1 << 16


class Atom:
    """A factor that polynomial arithmetic does not look into. Its key identifies it and orders it."""

    __slots__ = ("axes", "key", "operands")

    def __init__(self, key: str, *operands: Size) -> None:
        self.key = key
        self.operands = operands
        self.axes: frozenset[Axis] = frozenset().union(*map(axes_of, operands))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return show(self.expr)

    @property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A number that arrives with a call, or is read from data during one."""

    __slots__ = ("hint", "least", "name")

    def __init__(self, name: str, least: int | None = 0, hint: int = 64) -> None:
        super().__init__(f"{name}>={least}~{hint}")
        self.name, self.least, self.hint = name, least, hint


class Axis(Atom):
    """A coordinate that runs from 0 to `extent - 1`."""

    __slots__ = ("extent", "number")

    def __init__(self, number: int, extent: Size) -> None:
        super().__init__(f"#{number:03}<{_key(extent)}>")
        self.number, self.extent = number, extent
        self.axes = frozenset((self,))


class Quotient(Atom):
    __slots__ = ()

    def __init__(self, dividend: Size, divisor: Size) -> None:
        super().__init__(f"({_key(dividend)})//({_key(divisor)})", dividend, divisor)


class Maximum(Atom):
    __slots__ = ()

    def __init__(self, first: Size, second: Size) -> None:
        super().__init__(f"max({_key(first)},{_key(second)})", first, second)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Expr:
    """A polynomial that is not a constant. Terms of the highest degree come first."""

    __slots__ = ("axes", "key", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.key = "+".join("*".join([str(factor), *(atom.key for atom in atoms)]) for atoms, factor in terms)
        self.axes: frozenset[Axis] = frozenset().union(*(atom.axes for atoms, _ in terms for atom in atoms))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return show(self)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is known only at run time")

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


# ---- looking inside


def axes_of(size: Size) -> frozenset[Axis]:
    return size.axes if isinstance(size, Expr) else frozenset()


def atoms_of(size: Size) -> Iterator[Atom]:
    """Every atom, the nested ones too."""
    for atoms, _ in _terms(size):
        for atom in atoms:
            yield atom
            for operand in atom.operands:
                yield from atoms_of(operand)


def symbols_of(*sizes: Size) -> set[Symbol]:
    return {atom for size in sizes if isinstance(size, Expr) for atom in atoms_of(size) if isinstance(atom, Symbol)}


def complexity(*sizes: Size) -> int:
    """Grows with the length of the sizes' text."""
    return sum(len(_key(size)) for size in sizes)


def as_atom(size: Size) -> Atom | None:
    match _terms(size):
        case (((atom,), 1),):
            return atom
    return None


@lru_cache(_CACHED_EXPRESSIONS)
def stride_along(size: Size, axis: Axis) -> Size | None:
    """How much a size grows for each step along an axis, if that is the same everywhere."""
    stride: Size = 0
    for atoms, coefficient in _by_axes(size).items():
        if atoms == (axis,):
            stride = coefficient
        elif any(axis in atom.axes for atom in atoms):
            return None
    return stride


def show(size: Size, spell: Callable[[Atom], str] | None = None) -> str:
    """Writes a size in the syntax that Python and C share. `spell` says how to write an atom."""
    text = ""
    for atoms, coefficient in _terms(size):
        factors = [(spell or _spell)(atom) for atom in atoms]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join(factors)
    return text or "0"


def _spell(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    if isinstance(atom, Axis):
        return f"i{atom.number}"
    first, second = atom.operands
    return f"{'div' if isinstance(atom, Quotient) else 'max'}({first}, {second})"


# ---- building


def maximum(first: Size, second: Size) -> Size:
    if at_most(second, first):
        return first
    if at_most(first, second):
        return second
    return Maximum(*sorted((first, second), key=_key)).expr


def minimum(first: Size, second: Size) -> Size:
    return first + second - maximum(first, second)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def dot(first: Sequence[Size], second: Sequence[Size]) -> Size:
    return _dot(tuple(first), tuple(second))


@lru_cache(_CACHED_EXPRESSIONS)
def _dot(first: Shape, second: Shape) -> Size:
    return _polynomial(term for a, b in zip(first, second, strict=True) for term in _terms(a * b))


def substitute(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """Replaces symbols and axes, all at once, and simplifies."""
    if isinstance(size, int):
        return size
    return _substitute(size, tuple(replacements.items()))


@lru_cache(_CACHED_EXPRESSIONS)
def _substitute(size: Size, replacements: tuple[tuple[Atom, Size], ...]) -> Size:
    table = dict(replacements)

    def replace(atom: Atom) -> Size:
        if not atom.operands:
            return table.get(atom, atom.expr)
        first, second = (_substitute(operand, replacements) for operand in atom.operands)
        return _floor_divide(first, second) if isinstance(atom, Quotient) else maximum(first, second)

    return _polynomial(term for atoms, factor in _terms(size) for term in _terms(product(map(replace, atoms)) * factor))


def evaluate(size: Size, values: Mapping[Atom, int]) -> int:
    def of_atom(atom: Atom) -> int:
        if not atom.operands:
            return values[atom]
        first, second = (evaluate(operand, values) for operand in atom.operands)
        return max(first, second) if isinstance(atom, Maximum) else second and first // second

    return sum(factor * math.prod(map(of_atom, atoms)) for atoms, factor in _terms(size))


def evaluator(sizes: Sequence[Size], places: Mapping[Symbol, int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """A quick `evaluate` of many sizes. It takes a sequence, in which each symbol's value has a place."""

    def spell(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"values[{places[atom]:d}]"
        first, second = (show(operand, spell) for operand in atom.operands)
        return f"max({first}, {second})" if isinstance(atom, Maximum) else f"({second} and ({first}) // ({second}))"

    # The text has nothing but numbers and operators, whatever the symbols are called.
    return eval(f"lambda values: ({''.join(f'{show(size, spell)}, ' for size in sizes)})")  # type: ignore[no-any-return]


@lru_cache(_CACHED_EXPRESSIONS)
def estimate(size: Size) -> int:
    """A size's value in the call that was traced. Only for choices that cannot change a result."""
    return evaluate(size, {symbol: symbol.hint for symbol in symbols_of(size)})


# ---- arithmetic


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _terms(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    if not kept:
        return 0
    return Expr(tuple(kept)) if kept[0][0] else kept[0][1]


@lru_cache(_CACHED_EXPRESSIONS)
def _add(first: Size, second: Size) -> Size:
    return _polynomial(_terms(first) + _terms(second))


@lru_cache(_CACHED_EXPRESSIONS)
def _multiply(first: Size, second: Size) -> Size:
    return _polynomial((tuple(sorted(a + b)), m * n) for a, m in _terms(first) for b, n in _terms(second))


def _by_axes(size: Size) -> dict[Monomial, Size]:
    """Reads a size as a polynomial in what depends on axes, with coefficients that do not."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for atoms, coefficient in _terms(size):
        fixed = tuple(atom for atom in atoms if not atom.axes)
        groups.setdefault(tuple(atom for atom in atoms if atom.axes), []).append((fixed, coefficient))
    return {atoms: _polynomial(terms) for atoms, terms in groups.items()}


def _long_divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and remainder with `dividend == quotient * divisor + remainder`."""
    leading_atoms, leading_coefficient = _terms(divisor)[0]
    quotient: Size = 0
    remainder: Size = 0
    while dividend != 0:
        atoms, coefficient = _terms(dividend)[0]
        rest = list(atoms)
        times = coefficient // leading_coefficient
        if atoms and times < 0:  # towards zero, so that a flipped axis stays in the remainder
            times = -(-coefficient // leading_coefficient)
        for atom in leading_atoms:
            if atom in rest:
                rest.remove(atom)
            else:
                times = 0
        step = _polynomial([(tuple(rest), times)])
        left_over = _polynomial([(atoms, coefficient - times * leading_coefficient)])
        quotient, remainder = quotient + step, remainder + left_over
        dividend = dividend - step * divisor - left_over
    return quotient, remainder


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    quotient, remainder = _long_divide(dividend, divisor)
    return quotient if remainder == 0 else None


@lru_cache(_CACHED_EXPRESSIONS)
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        return 0  # only the coordinates of an empty tensor are divided by zero, and they are never used
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    whole, rest = _long_divide(dividend, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return whole
    return whole + _divide_remainder(rest, divisor)


def _divide_remainder(dividend: Size, divisor: Size) -> Size:
    """Uses `x // (a * b) == x // a // b`, for positive `a` and `b`, in whichever direction simplifies."""
    known = set(atoms_of(dividend))
    for factor in _common_factors(dividend, divisor):
        other = divide_exactly(divisor, factor)
        if other is not None and factor != 1 and other != 1 and at_most(0, factor) and at_most(0, other):
            partial = dividend // factor
            if known.issuperset(atoms_of(partial)):
                return partial // other
    match _terms(dividend):
        case (((Quotient(operands=(inner, first)),), 1),) if at_most(0, first) and at_most(0, divisor):
            return inner // (first * divisor)
    return Quotient(dividend, divisor).expr


def _common_factors(dividend: Size, divisor: Size) -> Iterator[Size]:
    yield math.gcd(*(coefficient for _, coefficient in _terms(dividend) + _terms(divisor)))
    for atoms, coefficient in _by_axes(dividend).items():
        if atoms:
            yield math.gcd(coefficient, divisor) if type(coefficient) is type(divisor) is int else coefficient


# ---- bounds


def at_most(first: Size, second: Size) -> bool:
    """Whether `first <= second` always. False means that it could not be shown."""
    if isinstance(first, int) and isinstance(second, int):
        return first <= second
    least = _least(second - first)
    return least is not None and least >= 0


@lru_cache(_CACHED_EXPRESSIONS)
def _least(size: Size) -> int | None:
    fixed = _extreme_over_axes(size, upper=False)
    if fixed is None:
        return None
    # With each atom written as its least value plus something that is not negative, the constant term is a lower bound
    # if no other coefficient is negative.
    shifted: Size = 0
    for atoms, coefficient in _terms(fixed):
        term: Size = coefficient
        for atom in atoms:
            least = _least_of_atom(atom)
            if least is None:
                return None
            term = term * (atom.expr + least)
        shifted = shifted + term
    if any(atoms and coefficient < 0 for atoms, coefficient in _terms(shifted)):
        return None
    return dict(_terms(shifted)).get((), 0)


def _least_of_atom(atom: Atom) -> int | None:
    if isinstance(atom, Symbol):
        return atom.least
    first, second = atom.operands
    bounds = [bound for bound in (_least(first), _least(second)) if bound is not None]
    if isinstance(atom, Maximum):
        return max(bounds, default=None)
    if len(bounds) < 2 or bounds[1] < 0:
        return None
    if isinstance(second, int):
        return bounds[0] // second
    return 0 if bounds[0] >= 0 else None


def _extreme_over_axes(size: Size, upper: bool) -> Size | None:
    """A bound that mentions no axis."""
    total: Size = 0
    for atoms, coefficient in _by_axes(size).items():
        if not atoms:
            total = total + coefficient
            continue
        rising = at_most(0, coefficient)
        if len(atoms) > 1 or not (rising or at_most(coefficient, 0)):
            return None
        extreme = _extreme_of_atom(atoms[0], upper == rising)
        if extreme is None:
            return None
        total = total + coefficient * extreme
    return total


def _extreme_of_atom(atom: Atom, upper: bool) -> Size | None:
    if isinstance(atom, Axis):
        return atom.extent - 1 if upper else 0
    first, second = (_extreme_over_axes(operand, upper) for operand in atom.operands)
    if first is None or second is None:
        return None
    if isinstance(atom, Maximum):
        return maximum(first, second)
    return first // second if second == atom.operands[1] and at_most(0, second) else None
