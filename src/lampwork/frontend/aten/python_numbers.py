"""Where Python's arithmetic on numbers that vary is not that of int64 and float64.

Its integers never wrap, and most of its functions raise where C gives an infinity or NaN. A program checks for both,
and if a check fails the call is left to Python.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorPropertySource

from lampwork.frontend.aten.symbolic import SYMBOLIC

_LARGEST = float(2**62)
_MAY_OVERFLOW = (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, operator.pow, operator.lshift)
_TO_INTEGER = (math.trunc, math.floor, math.ceil, round, torch.sym_int)
_NEVER_RAISE = (
    *(operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs, operator.truediv),
    *(operator.getitem, torch.sym_float, torch.sym_min, torch.sym_max, torch.sym_ite),
)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def range_condition(function: Any, args: Sequence[Any], result: Any) -> Any:
    """What must hold for a program to compute a node as Python does: True, False, or a symbolic condition."""
    if not (isinstance(result, SYMBOLIC) and all(isinstance(x, (int, float, *SYMBOLIC)) for x in args)):
        return True
    if any(type(x) is int and abs(x) >= 2**63 for x in args):
        return False
    if isinstance(result, torch.SymFloat) and function not in _NEVER_RAISE:
        return abs(result) <= sys.float_info.max  # type: ignore[arg-type]
    if not isinstance(result, torch.SymInt):
        return True
    if function in _TO_INTEGER and is_unbounded(args[0]):
        return abs(args[0]) < _LARGEST
    if function in _MAY_OVERFLOW and not _counts_elements(result):
        first, *rest = map(torch.sym_float, args)
        return abs(first * 2.0 ** rest[0] if function is operator.lshift else function(first, *rest)) < _LARGEST
    return True


def may_raise(function: Any, args: Sequence[Any], result: Any) -> bool:
    """Whether Python itself may raise at a node."""
    if not isinstance(result, SYMBOLIC) or not any(map(is_unbounded, args)):
        return False
    if function in _DIVISIONS:
        return is_unbounded(args[1])
    return function in _TO_INTEGER or (isinstance(result, torch.SymFloat) and function not in _NEVER_RAISE)


def is_unbounded(number: Any) -> bool:
    """Whether it varies, and with something other than the sizes of tensors."""
    return isinstance(number, SYMBOLIC) and not all(_is_size(number, one) for one in number.node.expr.free_symbols)


def _is_size(number: Any, symbol: sympy.Symbol) -> bool:
    shape_env = number.node.shape_env
    if any(isinstance(source, TensorPropertySource) for source in shape_env.var_to_sources.get(symbol, ())):
        return True
    bounds = shape_env.var_to_range.get(symbol)
    return bounds is not None and bounds.is_int and bool(bounds.lower >= -(2**40)) and bool(bounds.upper <= 2**40)


def _counts_elements(number: torch.SymInt) -> bool:
    """Sums of products of distinct sizes are no larger than the tensors that a program could make of them."""
    expression = number.node.expr
    grows_fast = expression.has(sympy.Pow) or any(
        "Pow" in type(one).__name__ for one in expression.atoms(sympy.Function)
    )
    return not (is_unbounded(number) or grows_fast or any(abs(one) > 2**24 for one in expression.atoms(sympy.Integer)))
