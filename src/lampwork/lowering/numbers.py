"""Python numbers that are known only at run time, as scalars of the IR."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lampwork.ir.aten_calls import Formula, Ref, Unlowerable
from lampwork.ir.builder import Array, Builder
from lampwork.ir.primitives import PRIMITIVES
from lampwork.ir.sizes import Expr, Size, Symbol, symbols_of
from lampwork.lowering.elementwise import floor_divide, remainder
from lampwork.lowering.gathers import checked, out_of_bounds
from lampwork.support.pytorch import aten

_FOLDS = {"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "And": "and", "Or": "or"}
_FOLDS |= {"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"}
_FOLDS |= {"BitwiseFn_bitwise_and": "and", "BitwiseFn_bitwise_or": "or", "BitwiseFn_bitwise_xor": "xor"}
_SWAPPED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}
_OF_FLOATS = {"FloatTrueDiv": "div", "IntTrueDiv": "div", "FloatPow": "pow", "Pow": "pow", "TruncToFloat": "trunc"}
_TO_INTEGERS = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round"}


class RuntimeNumbers:
    def __init__(self, builder: Builder, derived: dict[Symbol, Formula]) -> None:
        self.builder, self.derived = builder, derived
        self.floats: dict[Any, Array] = {}

    def bind(self, number: Any, value: Array) -> None:
        """Ties what torch calls the result of `item()` to its value."""
        if isinstance(number, Formula) and number.function == "Symbol":
            self.floats.setdefault(number.operands[0], self.builder.copy(value.to(torch.float64)))
            return
        if isinstance(number, Formula):  # a truth value, which torch writes as `symbol == 1`
            number = next((operand for operand in number.operands if isinstance(operand, Expr)), None)
        if isinstance(number, int | Expr) and not isinstance(number, bool):
            self.builder.bind(number, value)

    def derive(self, *sizes: Any) -> None:
        """Works out the derived symbols in some sizes, where that has not been done yet."""
        for symbol in sorted(symbols_of(*sizes)):
            if symbol in self.derived and symbol not in self.builder.symbols:
                self.builder.bind(symbol.expr, self.value(self.derived[symbol]))

    def value(self, number: Any) -> Array:
        """A Python number as a scalar of type bool, int64 or float64."""
        if not isinstance(number, Formula):
            self.derive(number)
            dtype = (
                torch.bool if isinstance(number, bool) else torch.float64 if isinstance(number, float) else torch.int64
            )
            return self.builder.cast(number, dtype)
        name = number.function
        if name == "Symbol":
            if number.operands[0] not in self.floats:
                raise Unlowerable("it takes a float that varies")
            return self.floats[number.operands[0]]
        if name == "Piecewise":
            return self._piecewise(number)
        operands = [self.value(operand) for operand in number.operands]
        dtype = functools.reduce(torch.promote_types, (operand.dtype for operand in operands))
        return _apply(name, [operand.to(dtype) for operand in operands])

    def _piecewise(self, formula: Formula) -> Array:
        pairs = [tuple(map(self.value, pair.operands)) for pair in formula.operands if isinstance(pair, Formula)]
        dtype = functools.reduce(torch.promote_types, (value.dtype for value, _ in pairs))
        result = pairs[-1][0].to(dtype)
        for value, condition in reversed(pairs[:-1]):
            result = condition.select(value.to(dtype), result)
        return result


def _slice(b: Builder, out: Ref, x: Ref, dimension: int, start: Size | None, end: Size | None, step: Size) -> None:
    size = x.shape[dimension]
    bounds = (b.cast(bound, torch.int64) for bound in (0 if start is None else start, size if end is None else end))
    first, last = ((bound < 0).select(bound + size, bound).clamp(0, size) for bound in bounds)
    b.bind(out.shape[dimension], ((last - first).apply("maximum", 0) + (step - 1)).apply("quotient", step))
    b.bind(out.offset, first * x.strides[dimension] + x.offset)


def _select(b: Builder, out: Ref, x: Ref, dimension: int, index: Size) -> None:
    size = x.shape[dimension]
    place, _ = checked(b.cast(index, torch.int64), size, IndexError, out_of_bounds(dimension, size), wraps=True)
    b.bind(out.offset, place * x.strides[dimension] + x.offset)


VIEWS_BY_DATA: dict[Any, Callable[..., None]] = {aten.find("slice.Tensor"): _slice, aten.find("select.int"): _select}
"""Views by a number from data, whose sign torch does not know. Each works out the symbols that torch made up for it."""


def _apply(name: str, operands: list[Array]) -> Array:
    first, *rest = operands
    real = first.to(torch.float64)
    if name in _FOLDS:
        return functools.reduce(lambda a, b: a.apply(_FOLDS[name], b), operands)
    if name in _SWAPPED:
        return rest[0].apply(_SWAPPED[name], first)
    if name in _OF_FLOATS:
        return real.apply(_OF_FLOATS[name], *(operand.to(torch.float64) for operand in rest))
    if name in _TO_INTEGERS:
        return real.apply(_TO_INTEGERS[name]).to(torch.int64)
    if (unary := name.removeprefix("OpaqueUnaryFn_")) in PRIMITIVES and not rest:
        return real.apply(unary)
    match name:
        case "ToFloat":
            return real
        case "Identity":
            return first
        case "Abs":
            return abs(first)
        case "Not":
            return ~first
        case "PowByNatural":
            return first.apply("integer_pow", *rest)
        case "FloorDiv":
            return floor_divide(first, *rest)
        case "Mod" | "PythonMod":
            return remainder(first, *rest)
    raise Unlowerable(f"it applies {name} to a number that varies")
