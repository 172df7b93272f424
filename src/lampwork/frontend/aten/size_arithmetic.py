"""Remembers the results of arithmetic on symbolic sizes.

Each fake tensor multiplies, adds and compares its sizes dozens of times, and torch takes every one of those through
sympy. A trace has only a few hundred different ones. A remembered result is never wrong: it may only be less
simplified than a new one, and torch simplifies a size again whenever it is read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

from lampwork.support.pytorch.patches import patched

_BINARY = (
    *("add", "sub", "mul", "mod", "int_floordiv", "sym_min", "sym_max"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)
_PROXY = torch._C._TorchDispatchModeKey.PROXY


@contextlib.contextmanager
def remembering_arithmetic() -> Iterator[None]:
    """Call this under Dynamo's lock."""
    methods = vars(SymNode)
    operators = {name: _binary(methods[name]) for name in _BINARY}
    resolve = _resolver(methods["expr"].fget)
    with patched(
        SymNode,
        **operators,
        wrap_int=_constant(methods["wrap_int"]),
        expr=property(lambda node: resolve(node)[1]),
        maybe_as_int=lambda node: resolve(node)[2],
    ):
        yield


def _results(node: Any) -> dict[Any, Any]:
    return vars(node.shape_env).setdefault("_lampwork_arithmetic", {})  # type: ignore[no-any-return]


def _binary(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def operator(node: Any, other: Any) -> Any:
        if node.shape_env is None or type(other) is not SymNode or torch._C._get_dispatch_mode(_PROXY):
            return original(node, other)  # `make_fx` must see each operation
        results, key = _results(node), (original, id(node._expr), id(other._expr), node.pytype, other.pytype)
        if (known := results.get(key)) is None:
            known = results[key] = original(node, other), node._expr, other._expr  # they keep their ids
        return known[0]

    return operator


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
