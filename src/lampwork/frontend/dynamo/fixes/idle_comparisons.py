"""Adds no guard for a comparison of sizes that cannot matter, as in `length > 1 and mask is None` with a mask.

Attention layers ask this, and a guard would give a step of one token a graph of its own.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables

from lampwork.frontend.dynamo.fixes.hooks import around_instructions

_NEVER = ("not is_torchdynamo_compiling()", "not torch.compiler.is_compiling()")


def skipping_idle_comparisons() -> contextlib.AbstractContextManager[None]:
    return around_instructions(("COMPARE_OP",), _compare)


def _compare(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    original(tx, instruction)
    if isinstance(tx.stack[-1], variables.SymNodeVariable):
        line = linecache.getline(tx.f_code.co_filename, tx.lineno, tx.f_globals).strip()
        if (rest := _next_condition(line)) and _is_false(rest, tx):
            tx.stack[-1] = variables.ConstantVariable.create(False)


@functools.lru_cache(maxsize=1024)
def _next_condition(line: str) -> str | None:
    """If a whole statement's only comparison of numbers starts an `and`, what follows that."""
    is_test = line.startswith(("if ", "elif "))
    try:
        (statement,) = ast.parse(f"{line.removeprefix('el')} pass" if is_test else line).body
    except (SyntaxError, ValueError):
        return None
    comparisons = [
        one
        for one in ast.walk(statement)
        if isinstance(one, ast.Compare) and not isinstance(one.ops[0], ast.Is | ast.IsNot)
    ]
    match getattr(statement, "test" if is_test else "value", None):
        case ast.BoolOp(ast.And(), [ast.Compare(ops=[_]) as first, second, *_]) if comparisons == [first]:
            return ast.unparse(second) if isinstance(statement, ast.If | ast.Assign) else None
    return None


def _is_false(condition: str, tx: Any) -> bool:
    if condition in _NEVER:
        return True
    variable = tx.symbolic_locals.get(condition.removesuffix(" is None")) if condition.endswith(" is None") else None
    return variable is not None and isinstance(variable.realize(), variables.TensorVariable)
