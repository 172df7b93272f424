"""Users' operators: knowing one again in another process, and calling it with as little in between as is sound."""

from __future__ import annotations

import hashlib
import importlib
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch._library import simple_registry
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor

from lampwork.support.pytorch import aten

_UNCONVERTED = {"str": (str,), "bool": (bool,), "float": (float,), "int": (int, torch.SymInt)}
_is_profiling = torch._C._autograd._profiler_enabled


def only_overload(function: Callable[..., Any]) -> Any:
    if isinstance(function, OpOverloadPacket) and len(overloads := function.overloads()) == 1:
        return getattr(function, overloads[0])
    return function


def lasting_name(value: Any) -> str | None:
    """A name that another process would give the operator, or None if tracing runs the user's code for it."""
    operator: Any = value._opoverload if type(value) is CustomOpDef else value
    if type(operator) not in (OpOverload, OpOverloadPacket):
        return None
    overloads = (
        [getattr(operator, n) for n in operator.overloads()] if type(operator) is OpOverloadPacket else [operator]
    )
    if aten.is_built_in(overloads[0]):
        return f"operator {operator}"
    if any(one.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd) for one in overloads):
        return None
    return f"operator {operator} {[str(one._schema) for one in overloads]}"


def identity_of(operator: OpOverload) -> tuple[str, str, str]:
    """Its name, its schema, and a hash of its fake kernel, whose word a program has taken for its results' sizes."""
    name = f"{operator.namespace}::{operator.__name__}"
    if aten.is_built_in(operator):
        return name, str(operator._schema), ""
    registered = simple_registry.singleton.find(operator.name()).fake_impl.kernel
    fake = OPDEFS[operator.name()]._abstract_fn if operator.name() in OPDEFS else registered and registered.func
    code = getattr(inspect.unwrap(fake) if fake else None, "__code__", None)
    return name, str(operator._schema), hashlib.sha256(_outline(code)).hexdigest()[:16] if code else ""


def _outline(code: CodeType) -> bytes:
    constants = (_outline(one) if isinstance(one, CodeType) else repr(one).encode() for one in code.co_consts)
    return b" ".join((code.co_code, repr(code.co_names).encode(), *constants))


def is_registered(name: str) -> bool:
    namespace, _, short = name.partition("::")
    return not short or hasattr(getattr(torch.ops, namespace), short)


def find_again(name: str, schema: str, fake: str) -> OpOverload | str:
    """The operator with this identity, or why there is none. An empty `fake` matches any."""
    if name.startswith("lampwork::"):
        importlib.import_module("lampwork.attn.operators")
    try:
        operator = aten.find(name)
    except AttributeError:
        return f"the operator {name.removesuffix('.default')} is not registered"
    _, found_schema, found_fake = identity_of(operator)
    if found_schema != schema:
        return f"the schema of {operator.name()} changed from {schema} to {found_schema}"
    return operator if fake in ("", found_fake) else f"the fake kernel of {operator.name()} changed"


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
