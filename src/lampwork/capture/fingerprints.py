"""Names for objects that an entry depends on by identity, such as classes, functions and code.

An entry holds the fingerprint. Linking finds the object at the entry's path, compares fingerprints, and from then on
accepts that very object alone.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import os
import types
from typing import Any

from lampwork.capture.literals import encode, is_literal

_THIS_PROCESS = f"in process {os.urandom(8).hex()}"
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def fingerprint(value: Any) -> str:
    return _lasting_name(value) or f"{_qualified(type(value))} object at {id(value):#x} {_THIS_PROCESS}"


def is_lasting(name: str) -> bool:
    """Whether an object of another process can have this fingerprint."""
    return not name.endswith(_THIS_PROCESS)


def _lasting_name(value: Any) -> str | None:
    if isinstance(value, type):
        return f"class {_qualified(value)}"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, types.CodeType):
        return f"code {value.co_name} {_digest(value)}"
    if isinstance(value, types.FunctionType):
        return f"function {_qualified(value)} {_digest(value.__code__)}"
    if isinstance(value, enum.Enum):
        return f"member {_qualified(type(value))}.{value.name}"
    if isinstance(value, _BUILT_IN) and isinstance(getattr(value, "__self__", None), types.ModuleType | type | None):
        return f"built-in {_qualified(value)}"
    if value is None or type(value) is bool:
        return repr(value)
    return None


def _qualified(value: Any) -> str:
    return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"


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
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
