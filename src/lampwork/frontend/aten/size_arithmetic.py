"""Makes torch's arithmetic on symbolic sizes quick, and bounds the work that a trace may spend on it.

Each fake tensor multiplies, adds and compares its sizes dozens of times, and torch takes every one of those through
sympy. A trace has only a few hundred different ones, so they are remembered. A remembered result is never wrong: it may
only be less simplified than a new one, and torch simplifies a size again whenever it is read.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import IntTrueDiv, Mod, PythonMod

from lampwork.frontend.aten import size_forms as forms
from lampwork.support.pytorch.patches import patched

_BINARY = (
    *("add", "sub", "mul", "mod", "int_floordiv", "sym_min", "sym_max"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)
_ON_HINTS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "sym_min": min,
    "sym_max": max,
    "mod": operator.mod,
    "int_floordiv": operator.floordiv,
}
_COSTS = {
    "decide": 8,
    **dict.fromkeys(("mod", "int_floordiv", "sym_min", "sym_max", "lt", "le", "gt", "ge", "eq", "ne"), 4),
}
"""Beside that of a sum or product."""
_LOGGERS = (
    *(f"torch.fx.experimental.{name}" for name in ("symbolic_shapes", "sym_node", "recording")),
    *("torch._subclasses.fake_tensor", "torch.utils._sympy.interp"),
)
_PROXY = torch._C._TorchDispatchModeKey.PROXY


class Budget:
    """Work is counted in the lengths of the expressions, and not in seconds, so that every run decides alike."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit, self.spent, self.is_spent = limit, 0, False
        self._charged: set[Any] = set()

    def charge(self, operation: str, *operands: Any) -> None:
        """Raises once it is spent. Whatever torch makes of the error, `is_spent` tells the cause."""
        if (operation, operands) not in self._charged:
            self._charged.add((operation, operands))
            self.spent += sum(map(_length, operands)) * _COSTS.get(operation, 1)
        self.is_spent |= self.spent > self.limit
        if self.is_spent:
            raise RuntimeError("the sizes of this trace are too intricate to be symbolic")


@functools.lru_cache(4096)
def _length(expression: Any) -> int:
    return 1 + sum(map(_length, getattr(expression, "args", ())))


@contextlib.contextmanager
def quick_arithmetic(budget: Budget) -> Iterator[None]:
    """Call this under Dynamo's lock."""
    methods, decide = vars(SymNode), ShapeEnv._maybe_evaluate_static

    def decide_within_budget(shape_env: ShapeEnv, question: Any, **options: Any) -> Any:
        budget.charge("decide", question)
        return decide(shape_env, question, **options)

    resolve = _resolver(methods["expr"].fget)
    with (
        _quiet_once_spent(budget),
        patched(ShapeEnv, _maybe_evaluate_static=functools.wraps(decide)(decide_within_budget)),
        patched(
            SymNode,
            **{name: _binary(name, methods[name], budget) for name in _BINARY},
            **{name: _rounding(name, methods[name]) for name in ("floor", "ceil")},
            wrap_int=_constant(methods["wrap_int"]),
            expr=property(lambda node: resolve(node)[1]),
            maybe_as_int=lambda node: resolve(node)[2],
        ),
    ):
        yield


@contextlib.contextmanager
def _quiet_once_spent(budget: Budget) -> Iterator[None]:
    """Torch logs every error that passes through its shape code, but this one is no fault."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not budget.is_spent

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_shown)
            stack.callback(logger.removeFilter, is_shown)
        yield


def _results(node: Any) -> dict[Any, Any]:
    return vars(node.shape_env).setdefault("_lampwork_arithmetic", {})  # type: ignore[no-any-return]


def _is_ours(node: Any) -> bool:
    """`make_fx`, which Inductor and `torch.export` use, must see each operation outside an operator."""
    is_watched = torch._C._get_dispatch_mode(_PROXY) or _get_dispatch_mode_pre_dispatch(_PROXY)
    return node.shape_env is not None and not is_watched


def _binary(name: str, original: Callable[[Any, Any], Any], budget: Budget) -> Callable[[Any, Any], Any]:
    def compute(node: Any, other: Any) -> Any:
        if type(other) is not SymNode or not _is_ours(node):
            return original(node, other)
        left, right = node.expr, other.expr
        results, key = _results(node), (name, id(left), id(right), node.pytype, other.pytype)
        if (known := results.get(key)) is None:
            budget.charge(name, left, right)
            result = _in_normal_form(name, node, other) or original(node, other)
            known = results[key] = result, left, right  # they keep their ids
        return known[0]

    return compute


def _in_normal_form(name: str, node: Any, other: Any) -> SymNode | None:
    """None leaves it to torch."""
    if name not in _ON_HINTS or not all(one.pytype is int and type(one.hint) is int for one in (node, other)):
        return None
    left, right = node.expr, other.expr
    if any(not number.is_Integer for one in (left, right) for number in one.atoms(sympy.Number)):
        return None
    result = None
    if name in ("add", "sub"):
        if left.has(Mod, PythonMod) or right.has(Mod, PythonMod):
            result = forms.without_remainders(left + right if name == "add" else left - right)
    elif name in ("sym_max", "sym_min"):
        known = node.shape_env.bound_sympy(left - right)
        least, most = forms.bounds(left - right) or (known.lower, known.upper)
        if least >= 0 or most <= 0:
            result = left if (least >= 0) == (name == "sym_max") else right
    elif forms.is_positive_constant(right):
        whole = forms.quotient(left, right.p)
        if name == "int_floordiv":
            result = whole
        elif not (remainder := left - right * whole).free_symbols:
            result = remainder
    elif other.hint > 0 and (whole := forms.exact_quotient(left, right)) is not None:
        result = whole if name == "int_floordiv" else sympy.S.Zero
    return None if result is None else SymNode(result, node.shape_env, int, _ON_HINTS[name](node.hint, other.hint))


def _rounding(name: str, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def compute(node: Any) -> Any:
        """`math.ceil(size / 2)` is a quotient like any other."""
        if _is_ours(node) and node.hint is not None and isinstance(ratio := node.expr, IntTrueDiv):
            size, divisor = ratio.args
            if forms.is_positive_constant(divisor):
                whole = forms.quotient(size + (divisor - 1) * int(name == "ceil"), divisor.p)
                return SymNode(whole, node.shape_env, int, getattr(math, name)(node.hint))
        return original(node)

    return compute


def _constant(original: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    def wrap(node: Any, number: int) -> Any:
        if node.shape_env is None or type(number) is not int:
            return original(node, number)
        if (known := (results := _results(node)).get(number)) is None:
            known = results[number] = original(node, number)
        return known

    return wrap


def _resolver(original: Callable[[Any], Any]) -> Callable[[Any], tuple[int, Any, int | None]]:
    def resolve(node: Any) -> tuple[int, Any, int | None]:
        """The version of what is known about the symbols, the expression by it, and its value if that is constant."""
        version = node.shape_env._version_counter if node.shape_env else 0
        if (known := vars(node).get("_lampwork_resolved")) is None or known[0] != version:
            expression = original(node)
            is_constant = node.pytype is int and (isinstance(expression, int) or expression.is_number)
            known = node._lampwork_resolved = version, expression, int(expression) if is_constant else None
        return known  # type: ignore[no-any-return]

    return resolve
