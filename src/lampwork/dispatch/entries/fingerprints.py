"""Names for objects that an entry depends on by identity, such as classes, functions and code.

An entry holds the fingerprint. Linking finds the object at the entry's path, compares fingerprints, and from then on
accepts that very object alone.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import hashlib
import os
import sys
import types
from typing import Any, NoReturn

from lampwork.support.pytorch import custom_operators
from lampwork.support.pytorch.literals import encode, is_literal

THIS_PROCESS = f"in process {os.urandom(8).hex()}"
_METHODS = (types.FunctionType, property, staticmethod, classmethod)
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def fingerprint(value: Any) -> str:
    return _lasting_name(value) or f"{_qualified(type(value))} object at {id(value):#x} {THIS_PROCESS}"


class Fingerprints:
    """`fingerprint` for the length of one task, in which the same few classes come up many times and do not change."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, fingerprint(value)
        return self._known[id(value)][1]


def is_lasting(name: str) -> bool:
    """Whether an object of another process can have this fingerprint."""
    return not name.endswith(THIS_PROCESS)


def _lasting_name(value: Any) -> str | None:
    if isinstance(value, type):
        return f"class {_qualified(value)} {_outline(value)}"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, types.CodeType):
        return f"code {value.co_name} {_digest(value)}"
    if isinstance(value, types.FunctionType):
        return f"function {_qualified(value)} {_digest(value.__code__)}"
    if issubclass(type(value), type(NoReturn)):  # a special form such as `Literal`, or on Python 3.10 `Any`
        return repr(value)
    if isinstance(value, enum.Enum):
        # A trace reads a member's value with no guard of its own.
        stands_for = _stands_for(value)
        return None if stands_for is None else f"member {_qualified(type(value))}.{value.name} {stands_for}"
    if isinstance(value, _BUILT_IN) and isinstance(getattr(value, "__self__", None), types.ModuleType | type | None):
        return f"built-in {_qualified(value)}"
    if isinstance(value, types.BuiltinFunctionType):  # pybind11 binds each function to a record of its own
        is_named = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
        return f"built-in {value.__module__}.{value.__name__}" if is_named else None
    if isinstance(value, contextvars.ContextVar):  # what it holds is guarded apart
        return f"context variable {value.name}"
    if value is None or type(value) is bool:
        return repr(value)
    return custom_operators.lasting_name(value)


def _qualified(value: Any) -> str:
    return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"


def _outline(kind: type) -> str:
    """Depends on a class's bases and on which methods each has. The code of those that were traced is guarded apart."""
    outline = []
    for base in kind.__mro__:
        # What torch's classes have is fixed for its version, but for what importing more of it adds.
        members = {} if _qualified(base).startswith(("torch.", "builtins.")) else vars(base)
        outline.append((_qualified(base), sorted(name for name, one in members.items() if type(one) in _METHODS)))
    if issubclass(kind, enum.Enum):  # a trace finds members by name and by value with no guard
        outline += [(name, [str(_stands_for(member))]) for name, member in kind.__members__.items()]
    return _hash(outline)


def _stands_for(member: enum.Enum) -> Any:
    return encode(member.value) if is_literal(member.value) else _lasting_name(member.value)


def _hash(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=4096)
def _digest(code: types.CodeType) -> str:
    """Depends on what the code does, and not on its file or line."""
    constants = [
        _digest(one) if isinstance(one, types.CodeType) else encode(one) if is_literal(one) else repr(one)
        for one in code.co_consts
    ]
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    parts = (code.co_code, getattr(code, "co_exceptiontable", b""), signature, names, constants)
    return _hash(parts)
