"""NumPy's arrays are left to NumPy, and its scalars are constants.

Dynamo would run NumPy code as torch operators, which promote and round differently and return arrays for scalars. A
scale such as `numpy.sqrt(width)` is common in models, so that much is worked out by NumPy itself during the trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch._dynamo import utils
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import ConstantVariable, builder

from lampwork.frontend.dynamo.fixes.hooks import around, break_graph, intercepting, object_of
from lampwork.frontend.dynamo.observations import is_constant
from lampwork.support.pytorch.literals import NUMPY_SCALARS

_REDUCTIONS = (numpy.prod, numpy.sum, numpy.max, numpy.min, numpy.mean, numpy.clip, numpy.round)


@contextlib.contextmanager
def numpys_semantics() -> Iterator[None]:
    added = set(NUMPY_SCALARS) - utils.common_constant_types
    with (
        contextlib.ExitStack() as stack,
        torch._dynamo.config.patch(trace_numpy=False),
        around(builder.VariableBuilder, "_wrap", _wrap),
        around(ConstantVariable, "__init__", _new_constant),
        around(ConstantVariable, "as_proxy", _as_operand),
        intercepting("call_function", _call),
    ):
        stack.callback(utils.common_constant_types.difference_update, added)
        utils.common_constant_types.update(added)
        yield


def _wrap(original: Callable[..., Any], wrapper: Any, value: Any) -> Any:
    if type(value) not in NUMPY_SCALARS:
        return original(wrapper, value)
    wrapper.install_guards(GuardBuilder.TYPE_MATCH, GuardBuilder.EQUALS_MATCH)
    return ConstantVariable(value, source=wrapper.source)


def _new_constant(original: Callable[..., None], variable: Any, value: Any, **keywords: Any) -> None:
    original(variable, value, **keywords)
    variable.value = value  # Dynamo would turn it into one of Python's numbers


def _as_operand(original: Callable[..., Any], variable: Any) -> Any:
    """Torch takes a NumPy scalar as the Python number that it equals."""
    return value.item() if type(value := original(variable)) in NUMPY_SCALARS else value


def _call(original: Callable[..., None], tx: Any, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    function = object_of(callee)
    if type(function) is not numpy.ufunc and not any(function is one for one in (*NUMPY_SCALARS, *_REDUCTIONS)):
        return NotImplemented
    operands = [one.as_python_constant() for one in args if one.is_python_constant()]
    if not keywords and len(operands) == len(args) and all(is_constant(_as_tuple(one)) for one in operands):
        # If NumPy raises or warns, it does so again in Python.
        with contextlib.suppress(Exception), numpy.errstate(all="raise"):
            if type(result := function(*operands)) in NUMPY_SCALARS:
                return tx.push(ConstantVariable(result))
    return break_graph("NumPy computes with arrays in Python")


def _as_tuple(value: Any) -> Any:
    return tuple(value) if type(value) is list else value
