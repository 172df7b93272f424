"""Lets one graph serve sizes of 1 and larger ones, where torch's operators would tell them apart.

An operator asks whether a size is 1 to choose strides, or a cheaper way to the same values. Here it gets the answer for
larger sizes, with no guard. The program's own questions, and all that are about a range, are guarded as ever.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import sympy
from torch._dynamo import utils
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lampwork.frontend.dynamo.fixes.hooks import around

is_in_force = ContextVar("lampwork_ones_are_like_others", default=False)


@contextlib.contextmanager
def in_every_operator() -> Iterator[None]:
    def run_node(original: Callable[..., Any], *arguments: Any) -> Any:
        with as_if_larger():
            return original(*arguments)

    with around(utils, "run_node", run_node), contextlib.ExitStack() as stack:
        stack.callback(is_in_force.reset, is_in_force.set(True))
        yield


def as_if_larger() -> contextlib.AbstractContextManager[None]:
    return around(ShapeEnv, "evaluate_expr", _evaluate)


def is_size(shape_env: ShapeEnv, symbol: Any) -> bool:
    sources = shape_env.var_to_sources.get(symbol, ())
    return any(isinstance(one, TensorPropertySource) and one.prop is TensorProperty.SIZE for one in sources)


def _evaluate(original: Callable[..., Any], shape_env: ShapeEnv, question: Any, *rest: Any, **keywords: Any) -> Any:
    if isinstance(question, sympy.Eq | sympy.Ne | sympy.And | sympy.Or):
        question = shape_env.replace(question)
        if all(is_size(shape_env, symbol) for symbol in question.free_symbols):
            answer = _without_coincidences(question)
            if answer in (sympy.true, sympy.false):
                return answer
    return original(shape_env, question, *rest, **keywords)


@functools.lru_cache(maxsize=4096)
def _without_coincidences(question: Any) -> Any:
    """Settles each equation whose sides differ whenever all sizes are at least 2."""
    larger = {symbol: sympy.Dummy(integer=True, nonnegative=True) + 2 for symbol in question.free_symbols}

    def settle(equation: Any) -> Any:
        difference = sympy.expand((equation.lhs - equation.rhs).xreplace(larger))
        return (
            sympy.sympify(isinstance(equation, sympy.Ne))
            if difference.is_positive or difference.is_negative
            else equation
        )

    return question.replace(lambda part: isinstance(part, sympy.Eq | sympy.Ne), settle)
