"""Calls a user's operator with as little in between as is sound."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor

from lampwork.compat import aten

_UNCONVERTED = {"str": (str,), "bool": (bool,), "float": (float,), "int": (int, torch.SymInt)}
_is_profiling = torch._C._autograd._profiler_enabled


def only_overload(function: Callable[..., Any]) -> Any:
    if isinstance(function, OpOverloadPacket) and len(overloads := function.overloads()) == 1:
        return getattr(function, overloads[0])
    return function


def needs_no_dispatch(function: Callable[..., Any], examples: Sequence[Any]) -> bool:
    """Whether the dispatcher would hand these arguments, as they are, to a Python kernel that returns nothing."""
    operator = only_overload(function)
    if type(operator) is not OpOverload or operator.name() not in OPDEFS or operator._schema.returns:
        return False

    def is_passed_on(example: Any, parameter: Any) -> bool:
        if isinstance(example, torch.Tensor):
            is_plain = type(example) is FakeTensor and example.layout == torch.strided and not aten.is_lazy(example)
            return is_plain and example.device.type == "cpu" and not (example.requires_grad and torch.is_grad_enabled())
        return example is None or type(example) in _UNCONVERTED.get(str(parameter.type), ())

    return not torch.is_autocast_enabled("cpu") and all(map(is_passed_on, examples, operator._schema.arguments))


def shortest_way_to(function: Callable[..., Any], skips_dispatch: bool) -> Callable[..., Any]:
    """The dispatcher and the wrappers of `custom_op` take longer than a small piece does."""
    operator = only_overload(function)
    dispatch = operator._op if type(operator) is OpOverload else operator
    if not skips_dispatch or operator.name() not in OPDEFS:
        return dispatch
    kernels = OPDEFS[operator.name()]._backend_fns
    device = "cpu" if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU) else None

    def call(*arguments: Any) -> Any:
        if _is_profiling() or device not in kernels:
            return dispatch(*arguments)
        if not torch.is_inference_mode_enabled():
            aten.note_writes([x for x in aten.declared_writes(operator, arguments, {}) if x is not None])
        return kernels[device](*arguments)

    return call
