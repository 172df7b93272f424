"""Guards the Python state that Dynamo reads without a guard.

Dynamo guards a value that it finds at the end of a path from the call. It has no guard on a name being absent, on the
special methods of a class, on torch's own functions, on what the standard library keeps, or on what it asks of Python
directly. Those become observations, which every kind of dispatch checks as one more guard.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
import inspect
import os
import types
import typing
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Guard

from lampwork.frontend.dynamo.fixes.hooks import (
    Translator,
    around,
    around_instructions,
    break_graph,
    current_frame,
    intercepting,
    object_of,
    state_of,
)
from lampwork.frontend.dynamo.fixes.sources import Sources, is_guardable, is_importable
from lampwork.frontend.dynamo.observations import ABSENT, Observations, Watch, getenv, is_code, is_constant
from lampwork.frontend.dynamo.records import is_fixed, is_part_of_dynamo
from lampwork.support.pytorch.differences import presence_guard
from lampwork.support.pytorch.state import attention_kernels

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *(prefix + name for name in _BINARY.split() for prefix in ("", "r", "i")),
        *("neg", "pos", "abs", "invert", "lt", "le", "eq", "ne", "gt", "ge", "bool", "int", "float", "index", "round"),
        *("len", "getitem", "setitem", "delitem", "contains", "iter", "reversed", "torch_function"),
    )
)
_SPECIAL_METHODS = OPERATORS | {
    f"__{name}__"
    for name in (
        *("call", "getattr", "getattribute", "setattr", "delattr", "get", "set", "delete", "next", "missing", "hash"),
        *("enter", "exit", "str", "repr", "format", "complex", "trunc", "floor", "ceil", "del"),
    )
}

_QUERIES = {
    *(torch.cuda.is_available, torch.accelerator.is_available, torch.xpu.is_available, torch.cuda.device_count),
    *(torch.get_float32_matmul_precision, torch.backends.mha.get_fastpath_enabled, torch.is_anomaly_enabled),
}
"""Functions whose answer Dynamo builds into a trace, and that no other guard asks again."""
_ATTENTIONS = {torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.multi_head_attention_forward}


class Reads:
    """What one trace has read."""

    def __init__(self) -> None:
        self.observations, self.sources = Observations(), Sources()
        self.is_guarded = False
        self._kinds: set[type] = set()

    @staticmethod
    def of(tx: Any) -> Reads:
        if not (reads := state_of(tx.output, Reads)).is_guarded:
            reads.is_guarded = True
            guard = GlobalStateSource().make_guard(functools.partial(OBSERVED, observations=reads.observations))
            tx.output.guards.add(guard, collect_debug_stack=False)
        return reads

    def look_up(self, owner: Any, *names: str, by_value: bool = False) -> None:
        module = owner.__module__ if isinstance(owner, type) else getattr(owner, "__name__", "")
        is_immutable = isinstance(owner, type) and not owner.__flags__ & 1 << 9  # no heap type
        if not (is_immutable or is_part_of_dynamo(str(module))):
            self.observations.look_up(owner, names, by_value=by_value)

    def use_instance_of(self, kind: type) -> None:
        if kind not in self._kinds:
            self._kinds.add(kind)
            self.look_up(kind, *_SPECIAL_METHODS)


def OBSERVED(builder: Any, guard: Guard, observations: Observations) -> None:
    """Builds the guard, for a trace that Dynamo dispatches."""
    builder.guard_manager.lampwork_watch = watch = Watch(observations.lookups.values(), observations.queries)
    reference, reason = weakref.ref(watch), ["a class, a module or the environment changed"]
    builder.guard_manager.root.add_lambda_guard(lambda _: bool((one := reference()) and one.holds()), reason, None)


def take_watch(guard_manager: Any) -> Watch | None:
    """The caller keeps it alive from now on. In Dynamo's cache, it would keep the classes that it watches forever."""
    watch: Watch | None = vars(guard_manager).pop("lampwork_watch", None)
    return watch


@contextlib.contextmanager
def guarding_reads() -> Iterator[None]:
    with (
        around(Translator, "_load_attr", _load_attribute),
        around(Translator, "load_builtin", _load_builtin),
        around(InliningInstructionTranslator, "get_globals_source_and_value", _find_globals),
        intercepting("call_function", _call),
        intercepting("inline_user_function_return", _inline),
        around(variables.UserDefinedObjectVariable, "__init__", _new_instance),
        around(variables.UserDefinedClassVariable, "__init__", _new_class),
        around(variables.UserFunctionVariable, "bind_args", _bind_arguments),
        around_instructions(("BINARY_SUBSCR", "BINARY_OP", "DELETE_SUBSCR"), _subscript),
        around_instructions(("LOAD_SUPER_ATTR",), _load_from_super),
    ):
        yield


# ---- names


def _new_instance(original: Callable[..., None], variable: Any, *args: Any, **keywords: Any) -> None:
    original(variable, *args, **keywords)
    reads = Reads.of(current_frame())
    reads.use_instance_of(variable.value_type)
    reads.sources.note_class(variable.value_type, variable.cls_source)


def _new_class(original: Callable[..., None], variable: Any, *args: Any, **keywords: Any) -> None:
    original(variable, *args, **keywords)
    if isinstance(variable.value, type):
        reads = Reads.of(current_frame())
        reads.sources.note_class(variable.value, variable.source)
        if type(variable.value) is not abc.ABCMeta:
            reads.use_instance_of(type(variable.value))
        if issubclass(variable.value, enum.Enum) and not variable.source and not is_fixed_class(variable.value):
            variable.source = reads.sources.find(current_frame(), variable.value)  # its fingerprint has its members


def is_fixed_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "lampwork", "builtins", "collections", "enum", "typing")


def has_own_method(kind: type, name: str) -> bool:
    """Whether the class has this method from the user's Python."""
    method = inspect.getattr_static(kind, name, None)
    return type(method) is types.FunctionType and not is_fixed(method.__code__)


def _load_builtin(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    if not is_fixed(tx.f_code):
        Reads.of(tx).look_up(tx.f_globals, instruction.argval)
    original(tx, instruction)


def _load_attribute(original: Callable[..., None], tx: Any, name: str) -> None:
    with _reading_attribute(tx, tx.stack[-1].realize(), name):
        original(tx, name)


def _load_from_super(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    _look_up_in_bases(tx, object_of(tx.stack[-2]), tx.stack[-1], instruction.argval)
    original(tx, instruction)


def _look_up_in_bases(tx: Any, after: Any, instance: Any, name: str) -> None:
    kind = value if isinstance(value := object_of(instance), type) else type(value)
    for base in kind.__mro__[kind.__mro__.index(after) + 1 :] if after in kind.__mro__ else ():
        _refuse_if_assigned(tx, [base], name)
        if not _is_replaced_by_dynamo(base, name):
            Reads.of(tx).look_up(base, name)
        if name in vars(base):
            break


def _is_replaced_by_dynamo(kind: type, name: str) -> bool:
    return name in ("__init__", "__setstate__") and getattr(kind, name, None) is getattr(torch.nn.Module, name)


@contextlib.contextmanager
def _reading_attribute(tx: Any, variable: Any, name: str) -> Iterator[None]:
    """Guards a read of an attribute. The block must leave the attribute on the stack."""
    reads, value = Reads.of(tx), object_of(variable)
    owner: Any = None
    if variable.is_tensor():
        owner = variable.python_type()
    elif isinstance(variable, variables.SuperVariable):
        if variable.objvar is not None:
            _look_up_in_bases(tx, object_of(variable.typevar), variable.objvar, name)
    elif issubclass(type(value), types.ModuleType):
        is_polyfill = is_part_of_dynamo(tx.f_globals.get("__name__", ""))
        owner = None if is_polyfill or isinstance(vars(value).get(name), types.ModuleType) else value
    elif issubclass(type(value), type):
        owner = value
        reads.look_up(type(value), name)
        if has_own_method(type(value), "__getattr__") and inspect.getattr_static(value, name, ABSENT) is ABSENT:
            break_graph(f"{value.__name__}.{name} is read in Python, because the metaclass has a __getattr__")
        if not is_guardable(variable.source) and not is_fixed_class(value):
            variable.source = reads.sources.find(tx, value)
    elif issubclass(type(value), enum.Enum):
        owner = type(value)
        reads.look_up(value, name)
        if not variable.source and not is_fixed_class(owner) and value.name in owner.__members__:
            variable.source = AttrSource(reads.sources.find(tx, owner), value.name)
    elif isinstance(variable, variables.UserDefinedObjectVariable):
        owner = type(value)
        _guard_absence_from_instance(variable, name)
    elif type(value) is types.FunctionType and not is_fixed(value.__code__):
        if not variable.source and not isinstance(variable, variables.UserMethodVariable):
            variable.source = reads.sources.find(tx, value)
        _guard_presence(variable, name)

    if owner is not None and not (isinstance(owner, type) and _is_replaced_by_dynamo(owner, name)):
        reads.look_up(owner, name)
    if isinstance(owner, type):
        _refuse_if_assigned(tx, owner.__mro__[owner is value :], name)
    if name == "__dict__":
        _guard_own_names(tx, variable)
    yield
    if (
        isinstance(owner, type)
        and owner is value
        and isinstance(tx.stack[-1], variables.GetAttrVariable)
        and variable.source
    ):
        _read_from_metaclass(tx, value, variable.source, name)
    # A constant that came with no source, as one of `math` or `sys` may, is built into the graph.
    if owner is not None and not is_guardable(tx.stack[-1].source):
        found = inspect.getattr_static(owner, name, ABSENT)
        if is_constant(found) and not name.startswith("__"):
            reads.look_up(owner, name, by_value=True)
            if owner is value and isinstance(owner, type):
                reads.look_up(type(owner), name, by_value=True)
        elif type(found) in (list, set, tuple) and owner is value and variable.source and not name.startswith("__"):
            tx.stack[-1] = variables.VariableTracker.build(tx, found, AttrSource(variable.source, name))


def _refuse_if_assigned(tx: Any, classes: Sequence[type], name: str) -> None:
    """Dynamo sees what the call has assigned to a class through that class alone, and not through an instance."""
    effects = tx.output.side_effects
    for kind in classes:
        if kind in effects and effects.has_pending_mutation_of_attr(effects[kind], name):
            break_graph(f"{name} is read in Python, because the call has assigned {kind.__name__}.{name}")


def _read_from_metaclass(tx: Any, kind: type, source: Any, name: str) -> None:
    found = inspect.getattr_static(type(kind), name, ABSENT)
    if found is not ABSENT and not is_code(found) and inspect.getattr_static(kind, name) is found:
        tx.stack[-1] = variables.VariableTracker.build(tx, found, AttrSource(source, name))


def _guard_own_names(tx: Any, variable: Any) -> None:
    """Dynamo has no guard on what an object's `__dict__` lacks."""
    is_object = isinstance(variable, variables.UserDefinedObjectVariable | variables.UserDefinedClassVariable)
    if is_object and type(variable.value).__dictoffset__ and is_guardable(variable.source) and not is_fixed(tx.f_code):
        install_guard(AttrSource(variable.source, "__dict__").make_guard(GuardBuilder.MAPPING_KEYS_CHECK))


def _find_globals(original: Callable[..., Any], tx: Any, name: str) -> Any:
    """Dynamo looks for a function's globals in the module of that name, which may be another, as after `runpy`."""
    module_name = tx.f_globals.get("__name__")
    if module_name is None or is_fixed(tx.f_code) or is_importable(module_name, tx.f_globals):
        return original(tx, name)
    source = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", tx.f_globals))
    return tx.f_globals, VariableBuilder(tx, source)(tx.f_globals), DictGetItemSource(source, name)


def _guard_presence(variable: Any, name: str) -> None:
    if is_guardable(variable.source) and not name.startswith("__"):
        install_guard(presence_guard(variable.source, name))


def _guard_absence_from_instance(variable: Any, name: str) -> None:
    """Dynamo has no guard when it falls back on `__getattr__`, or when the program catches the `AttributeError`."""
    value = variable.value
    if not is_guardable(variable.source) or inspect.getattr_static(value, name, ABSENT) is not ABSENT:
        return
    if not type(value).__dictoffset__:
        return
    members = [vars(value).get(kind, ()) for kind in ("_parameters", "_buffers", "_modules")]
    if isinstance(value, torch.nn.Module) and any(name in kind for kind in members):
        return
    if isinstance(value, torch.nn.Module) and type(value).__getattr__ is torch.nn.Module.__getattr__:
        _guard_presence(variable, name)
    else:
        install_guard(
            variable.source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name))
        )


def _bind_arguments(original: Callable[..., Any], variable: Any, tx: Any, *args: Any, **keywords: Any) -> Any:
    """Gives a function a source, so that its closure and defaults are guarded and writes to them are replayed."""
    function = variable.fn
    if type(function) is types.FunctionType and not variable.get_source() and not is_fixed(function.__code__):
        cells = set(function.__code__.co_freevars) - {"__class__"}
        if cells or function.__defaults__ or function.__kwdefaults__:
            source = Reads.of(tx).sources.find(tx, function)
            return original(variables.UserFunctionVariable(function, source=source), tx, *args, **keywords)
    return original(variable, tx, *args, **keywords)


def _subscript(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    container = tx.stack[-2]
    try:
        original(tx, instruction)
    except exc.ObservedKeyError:
        if isinstance(container := container.realize(), variables.ConstDictVariable) and container.source:
            container.install_dict_keys_match_guard()
        raise


# ---- calls


def _call(original: Callable[..., None], tx: Any, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    function = object_of(callee)
    if (function is getattr or function is hasattr) and len(args) > 1 and args[1].is_python_constant():
        with _reading_attribute(tx, args[0].realize(), str(args[1].as_python_constant())):
            return original(tx, callee, args, keywords)
    if function is vars and args:
        _guard_own_names(tx, args[0].realize())
    elif (function is isinstance or function is issubclass) and len(args) == 2:
        _guard_type_check(tx, function, *args)
    elif issubclass(type(function), type):
        names = (name for name in ("__new__", "__init__") if not _is_replaced_by_dynamo(function, name))
        Reads.of(tx).look_up(function, *names)
    elif is_code(function) and function in _ATTENTIONS and torch.is_grad_enabled():
        Reads.of(tx).observations.ask(attention_kernels)
    elif is_code(function) and function in _QUERIES and not (args or keywords):
        return tx.push(variables.ConstantVariable.create(Reads.of(tx).observations.ask(function)))
    return NotImplemented


def _guard_type_check(tx: Any, check: Callable[..., bool], subject: Any, classes: Any) -> None:
    try:
        kind = subject.python_type() if check is isinstance else subject.as_python_constant()
        waiting = [classes.as_python_constant()]
    except NotImplementedError:  # Dynamo cannot tell either, and says so
        return
    for one in waiting:
        if type(one) is tuple or typing.get_origin(one) in (typing.Union, types.UnionType):
            waiting += one if type(one) is tuple else typing.get_args(one)
        elif isinstance(one := typing.get_origin(one) or one, type) and isinstance(kind, type):
            decides = getattr(type(one), "__instancecheck__" if check is isinstance else "__subclasscheck__")
            if decides in (abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__):
                if one not in kind.__mro__ and not (is_fixed_class(kind) and is_fixed_class(one)):
                    Reads.of(tx).observations.ask(issubclass, kind, one)
            elif type(decides) is types.FunctionType and not decides.__module__.startswith("torch."):
                break_graph(f"{check.__name__} runs in Python, because the metaclass of {one.__name__} decides it")


def _inline(original: Callable[..., Any], tx: Any, callee: Any, args: Any, keywords: Any, **options: Any) -> Any:
    """Every use of the environment ends in a method of `os.environ`."""
    code = callee.get_code()
    if code.co_filename != _ENVIRONMENT_FILE or not args or object_of(args[0]) is not os.environ:
        return NotImplemented
    if code.co_name != "__getitem__" or not args[1].is_python_constant() or args[1].python_type() is not str:
        break_graph("Code that lists or changes the environment runs in Python")
    if (value := Reads.of(tx).observations.ask(getenv, args[1].as_python_constant())) is None:
        exc.raise_observed_exception(KeyError, tx, args=[args[1]])
    return variables.ConstantVariable.create(value)


_ENVIRONMENT_FILE = type(os.environ).__getitem__.__code__.co_filename
