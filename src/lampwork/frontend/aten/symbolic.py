"""Torch's symbolic numbers, which are sympy expressions, as sizes and formulas."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from lampwork.ir import sizes
from lampwork.ir.aten_calls import Formula
from lampwork.ir.sizes import Size, Symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_UNKNOWN_SIZE = 64
"""What a size that depends on data is taken to be, in choices that cannot change a result."""

_SIZE_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


class SymbolTable:
    def __init__(self, shape_env: Any, least: Mapping[Any, int] | None = None) -> None:
        """`least` is for symbols that may be smaller than their environment believes."""
        self.shape_env, self._given_least = shape_env, least or {}
        self.derived: dict[Symbol, Formula] = {}
        self._sizes: dict[Any, Size] = {}

    def convert(self, number: Any) -> Any:
        return self.of_expression(number.node.expr) if isinstance(number, SYMBOLIC) else number

    def of_expression(self, expression: Any) -> Any:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Integer:
            return int(expression)
        if expression.is_Number:
            return float(expression)
        if not _is_integer(expression):
            return self._formula(expression)
        if expression not in self._sizes:
            self._sizes[expression] = self._size(expression)
        return self._sizes[expression]

    def _formula(self, expression: Any) -> Formula:
        if expression.is_Symbol:
            return Formula("Symbol", (expression.name,))
        return Formula(type(expression).__name__, tuple(map(self.of_expression, expression.args)))

    def _size(self, expression: Any) -> Size:
        if self._hint(expression) == 1 and self.shape_env._maybe_evaluate_static(sympy.Eq(expression, 1)):
            return 1  # a guard says so, and the size may therefore broadcast
        if expression.is_Symbol:
            return Symbol(expression.name, self._least(expression), self._hint(expression)).expr
        formula = self._formula(expression)
        operands = [operand for operand in formula.operands if isinstance(operand, Size)]
        if len(operands) == len(formula.operands):
            if formula.function in _SIZE_FUNCTIONS:
                return functools.reduce(_SIZE_FUNCTIONS[formula.function], operands)
            if formula.function in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] >= 0:
                return sizes.product([operands[0]] * operands[1])
            if formula.function == "Identity":
                return operands[0]
        symbol = Symbol(f"d{len(self.derived)}", self._least(expression), self._hint(expression))
        self.derived[symbol] = formula
        return symbol.expr

    def _least(self, expression: Any) -> int | None:
        lower = self.shape_env.bound_sympy(expression).lower
        if expression in self._given_least:
            lower = sympy.Integer(self._given_least[expression])
        elif not expression.free_symbols.isdisjoint(self._given_least):
            return None
        if not lower.is_Integer or lower < 0:
            return None
        return int(lower) if self._is_backed(expression) else 0  # the rest of its range is checked once it is read

    def _is_backed(self, expression: Any) -> bool:
        return bool(expression.free_symbols <= self.shape_env.backed_var_to_val.keys())

    def _hint(self, expression: Any) -> int:
        return (
            int(expression.xreplace(self.shape_env.backed_var_to_val)) if self._is_backed(expression) else _UNKNOWN_SIZE
        )


def _is_integer(expression: Any) -> bool:
    """Torch calls every remainder and floor division an integer, even of floats."""
    follows_operands = type(expression).__name__ in (*_SIZE_FUNCTIONS, "Identity")
    return bool(getattr(expression, "is_integer", False)) and (
        not follows_operands or all(map(_is_integer, expression.args))
    )
