"""Python that Dynamo traces unfaithfully. Each such construct is mended here, or breaks the graph."""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import random
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import builder, functions, misc, torch_function

from lampwork.frontend.dynamo.fixes.generation import substitute_in_a_step
from lampwork.frontend.dynamo.fixes.hooks import (
    around,
    around_instructions,
    break_graph,
    changed_objects,
    intercepting,
    is_in_try,
    object_of,
    skip_frame,
    state_of,
)
from lampwork.frontend.dynamo.fixes.lazy_hooks import install_hooks_first
from lampwork.frontend.dynamo.fixes.optimizers import substitute_for_step
from lampwork.frontend.dynamo.fixes.reads import Reads, has_own_method
from lampwork.frontend.dynamo.fixes.substitutes import SUBSTITUTES
from lampwork.frontend.dynamo.observations import is_code, is_constant
from lampwork.frontend.dynamo.records import is_fixed
from lampwork.support.pytorch.patches import overridden

_CACHED = type(functools.cache(len))
_ITERATES_A_SEQUENCE = collections.abc.Sequence.__iter__.__code__
"""It catches only IndexError, so closing it runs nothing."""
_GENERATOR = "A generator that outlives the graph runs in Python"
_RANDOM = "Python's random numbers are drawn in Python"


@contextlib.contextmanager
def pythons_semantics() -> Iterator[None]:
    with (
        around(misc.RandomClassVariable, "call_function", _refusing(_RANDOM)),
        overridden(misc.RandomVariable, "call_method", _refusing(_RANDOM)),
        around(variables.UserDefinedObjectVariable, "call_function", _call_object),
        around(variables.UserDefinedClassVariable, "call_function", _call_class),
        around(variables.BuiltinVariable, "call_function", _call_builtin),
        around(functions.WrapperUserFunctionVariable, "call_function", _call_wrapper),
        around(functions.LocalGeneratorObjectVariable, "reconstruct", _refusing(_GENERATOR)),
        around_instructions(("RETURN_VALUE",), _return),
        around(functions.LocalGeneratorObjectVariable, "__init__", _new_generator),
        around(OutputGraph, "compile_subgraph", _end_graph),
        around(torch_function.TensorWithTFOverrideVariable, "install_global", _new_subclass),
        around(builder.VariableBuilder, "_wrap", _wrap),
        intercepting("call_function", _call),
        intercepting("inline_user_function_return", _inline),
    ):
        yield


def _refusing(reason: str) -> Callable[..., Any]:
    return lambda *_, **__: break_graph(reason)


def _wrap(original: Callable[..., Any], wrapper: Any, value: Any) -> Any:
    """Dynamo takes a deque from outside to have no greatest length."""
    variable = original(wrapper, value)
    if type(value) is collections.deque:
        install_guard(AttrSource(wrapper.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
        variable.maxlen = variables.ConstantVariable.create(value.maxlen)
    return variable


def _call_object(original: Callable[..., Any], variable: Any, *args: Any, **keywords: Any) -> Any:
    _refuse_random(variable.value)
    return original(variable, *args, **keywords)


def _call(original: Callable[..., None], tx: Any, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    _refuse_random(function := object_of(callee))
    if function is weakref.ref and args and not args[0].source:
        skip_frame("A weak reference to something that the call makes is taken in Python")
    return NotImplemented


def _refuse_random(function: Any) -> None:
    if type(function) in (types.BuiltinMethodType, types.MethodType) and isinstance(function.__self__, random.Random):
        break_graph(_RANDOM)


class _Generators(list[Any]):
    """The frames of the generators that the call has made."""


def _new_generator(original: Callable[..., None], variable: Any, *args: Any, **keywords: Any) -> None:
    original(variable, *args, **keywords)
    state_of(variable.inline_tracer.output, _Generators).append(variable.inline_tracer)


def _return(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    """Dynamo would run the generator to its end, and return an iterator over what it gave."""
    if tx.parent is None and type(tx.stack[-1]) is functions.LocalGeneratorObjectVariable:
        skip_frame(_GENERATOR)
    original(tx, instruction)


def _end_graph(original: Callable[..., Any], output: Any, *args: Any, **keywords: Any) -> Any:
    """Python closes a generator as soon as it is dropped, which runs its `finally` blocks."""
    for frame in state_of(output, _Generators):
        is_suspended = frame.current_instruction.opname in ("YIELD_VALUE", "YIELD_FROM")
        if is_suspended and frame.f_code is not _ITERATES_A_SEQUENCE and (is_in_try(frame) or frame.block_stack):
            skip_frame(f"The generator {frame.f_code.co_name} is left inside a try or with block")
    return original(output, *args, **keywords)


def _new_subclass(original: Callable[..., Any], variable: Any, *args: Any, **keywords: Any) -> Any:
    """Dynamo traces an override into the graph, and it then applies again when the graph runs."""
    kind = variable.class_type
    code = getattr(getattr(kind.__torch_function__, "__func__", kind.__torch_function__), "__code__", None)
    if code and not is_fixed(code) and not hasattr(kind, "__tensor_flatten__"):
        skip_frame(f"Code that uses a {kind.__name__} runs in Python, because that has a __torch_function__")
    return original(variable, *args, **keywords)


def _call_class(original: Callable[..., Any], variable: Any, *args: Any, **keywords: Any) -> Any:
    kind = variable.value
    if type(getattr(kind, "__del__", None)) is types.FunctionType:
        skip_frame(f"A {kind.__name__} is made in Python, because it has a __del__")
    if has_own_method(type(kind), "__call__"):
        break_graph(f"A {kind.__name__} is made in Python, because its metaclass has a __call__")
    return original(variable, *args, **keywords)


def _call_builtin(original: Callable[..., Any], variable: Any, tx: Any, args: Any, keywords: Any) -> Any:
    """A hash of anything but a number differs between processes, or is an address. As a key's it does no harm."""
    is_seen = variable.fn is hash and tx.f_code.co_name != "__hash__" and not is_fixed(tx.f_code)
    if is_seen and not all(one.is_python_constant() and _is_numeric(one.as_python_constant()) for one in args):
        break_graph("hash runs in Python, unless it is of numbers")
    method = f"__{variable.fn.__name__.strip('_')}__"
    for kind in (one.value for one in args if type(one) is variables.UserDefinedClassVariable):
        if has_own_method(type(kind), method):
            break_graph(f"{method} of the class {kind.__name__} runs in Python, because its metaclass has one")
    return original(variable, tx, args, keywords)


def _is_numeric(value: Any) -> bool:
    return type(value) in (bool, int, float) or (type(value) is tuple and all(map(_is_numeric, value)))


def _call_wrapper(original: Callable[..., Any], variable: Any, tx: Any, args: Any, keywords: Any) -> Any:
    """Dynamo traces what a cache wraps, as if there were no cache. That only does for a pure function of constants."""
    cached = variable.wrapper_obj
    if type(cached) is not _CACHED or cached.__module__.startswith(("torch.", "lampwork.")):
        return original(variable, tx, args, keywords)
    reason = f"{cached.__name__} is called in Python, because it has a cache"
    arguments = [_constant(one, reason) for one in (*variable.self_args(), *args)]
    named = {name: _constant(one, reason) for name, one in keywords.items()}

    output = tx.output
    nodes, changed = len(output.graph.nodes), changed_objects(output)
    if type(cached.__wrapped__) is not types.FunctionType:
        break_graph(reason)
    inner = variables.VariableTracker.build(
        tx, cached.__wrapped__, variable.source and AttrSource(variable.source, "__wrapped__")
    )
    traced = _constant(inner.call_function(tx, list(args), keywords), reason)
    if len(output.graph.nodes) != nodes or changed_objects(output) != changed:
        break_graph(reason)
    # Asking fills the cache now, before the side effects that this call has had so far are applied.
    reads_a_change = not tx.symbolic_globals.keys().isdisjoint(cached.__wrapped__.__code__.co_names)
    if reads_a_change or (changed and cached.__wrapped__(*arguments, **named) != traced):
        break_graph(reason)
    answer = Reads.of(tx).observations.ask(cached, *arguments, **named)
    return variables.VariableTracker.build(tx, answer)


def _constant(variable: Any, otherwise: str) -> Any:
    value = variable.as_python_constant() if variable.is_python_constant() else variable
    if not (is_constant(value) or is_code(value)):
        break_graph(otherwise)
    return value


def _inline(original: Callable[..., Any], tx: Any, callee: Any, args: Any, keywords: Any, **options: Any) -> Any:
    code = callee.get_code()
    if code.co_filename == random.Random.shuffle.__code__.co_filename:
        break_graph(_RANDOM)
    install_hooks_first(tx, code, args)
    stand_in = SUBSTITUTES.get(code) or substitute_in_a_step(callee, args) or substitute_for_step(callee, args)
    if stand_in and tx.f_code is not stand_in.__code__:
        return original(tx, variables.UserFunctionVariable(stand_in), args, keywords, **options)  # type: ignore[arg-type]
    return NotImplemented
