"""The nodes of a graph that are no plain operator: assertions, and operators that take graphs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _pop_mode_temporarily

from lampwork.frontend.aten.python_numbers import range_condition
from lampwork.frontend.aten.recorder import Recorder
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.ir.aten_calls import DIVISION_BY_ZERO, Unlowerable
from lampwork.runtime.control_flow import Cond, WhileLoop

Compile: TypeAlias = Callable[[fx.GraphModule], Callable[..., Sequence[Any]]]

_ASSERTIONS = (torch._check, torch.ops.aten._assert_scalar.default)
_OUT_OF_RANGE = "arithmetic on Python numbers left the range of int64 or float64"
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def name_of(function: Callable[..., Any]) -> str | None:
    """The name of an operator that takes graphs."""
    return function.name() if isinstance(function, HigherOrderOperator) else None


def run(recorder: Recorder, function: Callable[..., Any], args: Any, keywords: Any, compile_branch: Compile) -> Any:
    """Calls a node's function on fake tensors, and tells the recorder what it did."""
    if any(function is assertion for assertion in _ASSERTIONS):
        message = args[1] if len(args) > 1 and isinstance(args[1], str) else "Expected cond to be True, but got False."
        return recorder.record(torch.ops.aten._assert_scalar.default, (args[0], message), {}, None)
    if any(function is division for division in _DIVISIONS):
        _check_divisor(recorder, *args)
    if function is torch.nn.functional.one_hot:
        return _one_hot(*args, **keywords)
    if not isinstance(function, HigherOrderOperator):
        result = function(*args, **keywords)
        if (condition := range_condition(function, args, result)) is False:
            raise Unlowerable("it computes with an integer of more than 64 bits")
        if condition is not True:
            recorder.record(torch.ops.aten._assert_scalar.default, (condition, _OUT_OF_RANGE), {}, None)
        return result
    with _pop_mode_temporarily():
        return _run_control(recorder, function, args, compile_branch)


def _check_divisor(recorder: Recorder, dividend: Any, divisor: Any) -> None:
    """Python's own divisions raise, though those inside torch's formulas do not."""
    if isinstance(divisor, SYMBOLIC) and not isinstance(dividend, Tensor) and not statically_known_true(divisor != 0):
        recorder.record(torch.ops.aten._assert_scalar.default, (divisor != 0, DIVISION_BY_ZERO), {}, None)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors torch leaves out its check, and a class that is out of range gives a row of zeros."""
    result = torch.nn.functional.one_hot(input, num_classes).contiguous()
    is_valid = (input >= 0) & (input < result.shape[-1])
    torch._assert_async(is_valid.all(), "Class values must be non-negative and smaller than num_classes.")
    return result


def _run_control(recorder: Recorder, function: HigherOrderOperator, args: Any, compile_branch: Compile) -> Any:
    if function.name() == "cond":
        predicate, *branches, operands = args
        control: Callable[..., Any] = Cond(*map(compile_branch, branches))
        operands = (predicate, *operands)
    elif function.name() == "while_loop":
        condition, body, carried, constant = args
        control = WhileLoop(compile_branch(condition), compile_branch(body), len(carried))
        operands = (*carried, *constant)
    else:
        raise Unlowerable(f"it calls {function.name()}")
    return recorder.record(control, operands, {}, function(*args))
