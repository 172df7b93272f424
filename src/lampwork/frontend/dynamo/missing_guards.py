"""The guards that Dynamo leaves out, and that can be added once a trace is done."""

from __future__ import annotations

import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import (
    AttrSource,
    TensorProperty,
    TensorPropertySource,
    TorchFunctionModeStackSource,
    TypeSource,
    is_from_skip_guard_source,
)
from torch._guards import ChainedSource, Guard, Source
from torch.utils.checkpoint import checkpoint

from lampwork.frontend.dynamo.fixes.hooks import value_at
from lampwork.support.trees import leaves

_DESCRIPTORS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)


def add_missing_guards(output: OutputGraph) -> None:
    """Dynamo guards an object's type and takes its methods for granted, and does not notice a first global hook."""
    instances: dict[type, Source] = {}
    for source, value in guarded_values(output, GuardBuilder.TYPE_MATCH):
        instances.setdefault(type(value), source)
        if isinstance(value, dict) and getattr(source, "member", "").endswith("_hooks"):
            output.guards.add(source.make_guard(GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)

    traced = {id(code) for code in output.tracing_context.traced_code}
    for kind, source in instances.items():
        attributes = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
        for name, method in attributes.items():
            assumed = name == "__call__" and issubclass(kind, torch.nn.Module)  # Dynamo skips to `forward`
            if isinstance(method, types.FunctionType) and (assumed or id(method.__code__) in traced):
                guard_function(output, AttrSource(TypeSource(source), name), method)
    for guard in guards_on_trusted_functions(output, list(output.variable_tracker_cache.items()), output.guards):
        output.guards.add(guard, collect_debug_stack=False)
    for source, value in guarded_values(output, GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
        if any(type(number) is float and not number for number in leaves(value)):
            output.guards.add(source.make_guard(SIGN_OF_ZERO), collect_debug_stack=False)


def SIGN_OF_ZERO(builder: Any, guard: Guard) -> None:
    """Builds a guard. Dynamo's own takes -0.0 for 0.0."""
    manager, text = builder.get_guard_manager(guard), repr(builder.get(guard))
    manager.add_lambda_guard(lambda value: repr(value) == text, [f"{guard.name} is {text}"], None)


def guards_on_trusted_functions(
    output: OutputGraph, variables: Iterable[tuple[Source, Any]], guards: Iterable[Guard]
) -> Iterator[Guard]:
    """Dynamo has no guard on a variable that holds such a thing as `Tensor.sin`, `(2).__mul__` or `checkpoint`."""
    guarded = {guard.originating_source for guard in guards}
    known: dict[Source, Any] = {}
    for source, variable in variables:
        if source in guarded or not variable.is_realized() or is_from_skip_guard_source(source):
            continue
        try:
            value = value_at(output, source, known)
        except Exception:  # the trace itself made it
            continue
        if isinstance(value, types.MethodWrapperType):  # it is new at each access, and its object is guarded
            yield source.make_guard(GuardBuilder.TYPE_MATCH)
            yield AttrSource(source, "__name__").make_guard(GuardBuilder.EQUALS_MATCH)
        elif isinstance(value, _DESCRIPTORS) or value is checkpoint:
            yield source.make_guard(GuardBuilder.ID_MATCH)


def guard_storage_offsets(output: OutputGraph, graph: fx.GraphModule) -> None:
    """An offset that is given to `as_strided` counts from the start of a storage, wherever an argument lies in it."""
    if not any(
        "as_strided" in str(node.target) and (len(node.args) > 3 or "storage_offset" in node.kwargs)
        for node in graph.graph.nodes
    ):
        return
    for argument in output.graphargs:
        if argument.source and argument.is_tensor and not argument.pass_arg_as_tensor:
            offset = TensorPropertySource(argument.source, TensorProperty.STORAGE_OFFSET)
            output.guards.add(offset.make_guard(GuardBuilder.EQUALS_MATCH), collect_debug_stack=False)


def guarded_values(output: OutputGraph, *kinds: Callable[..., Any]) -> list[tuple[Source, Any]]:
    known: dict[Source, Any] = {}
    guarded = [guard.originating_source for guard in output.guards if guard.create_fn in kinds]
    return [(source, value_at(output, source, known)) for source in guarded if not _is_in_a_mode(source)]


def _is_in_a_mode(source: Source) -> bool:
    """Dynamo takes the active modes off their stack while it traces, so nothing is found at such a source."""
    return isinstance(source.get_base() if isinstance(source, ChainedSource) else source, TorchFunctionModeStackSource)


def guard_function(output: OutputGraph, source: Source, function: types.FunctionType) -> None:
    code = function.__code__
    for check in (GuardBuilder.ID_MATCH, GuardBuilder.CLOSURE_MATCH):
        guard = source.make_guard(check)
        guard.user_stack = _stack_at(code)
        output.guards.add(guard, collect_debug_stack=False)


def _stack_at(code: types.CodeType) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([(code.co_filename, code.co_firstlineno, code.co_name, "")])
