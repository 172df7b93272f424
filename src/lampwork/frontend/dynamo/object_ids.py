"""Notices what a trace does with `id(x)`.

Dynamo takes the number for a constant, which ties the trace to one object of one process. Mostly it is only a key in a
table that the call itself makes, and then all that matters is which of the objects are the same.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo.variables import BuiltinVariable, ConstantVariable, VariableTracker
from torch._guards import Source

from lampwork.frontend.dynamo.fixes.hooks import value_at
from lampwork.support.pytorch.differences import dict_key_class
from lampwork.support.pytorch.patches import patched


class Addresses:
    """The objects whose `id` one trace took. Dynamo has no guard on them, so whoever keeps the trace must add one."""

    def __init__(self) -> None:
        self.taken: dict[Source, int] = {}
        self.read: set[int] = set()
        """The ids that the trace used as numbers."""

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Call this under Dynamo's lock."""
        dict_key = dict_key_class()
        call_function, keys_are_equal = BuiltinVariable.call_function, dict_key.__eq__

        def call(builtin: BuiltinVariable, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
            if builtin.fn is id and len(args) == 1 and not kwargs and (source := args[0].realize().source):
                self.taken[source] = number = id(value_at(tx.output, source))
                return _Address(number, self.read)
            return call_function(builtin, tx, args, kwargs)

        def equal(key: Any, other: Any) -> bool:
            are_addresses = type(key.vt) is _Address and type(getattr(other, "vt", None)) is _Address
            return bool(key.vt.is_python_equal(other.vt) if are_addresses else keys_are_equal(key, other))

        with patched(BuiltinVariable, call_function=call), patched(dict_key, __eq__=equal):
            yield


class _Address(ConstantVariable):
    """A constant that tells when it is read, except to be hashed or compared with its like."""

    def __init__(self, number: int, read: set[int], **kwargs: Any) -> None:
        VariableTracker.__init__(self, **kwargs)
        self.number, self.read = number, read

    @property
    def value(self) -> int:
        self.read.add(self.number)
        return self.number

    def python_type(self) -> type:
        return int

    def is_constant_none(self) -> bool:
        return False

    def hash_impl(self, tx: Any) -> tuple[int, bool]:
        return hash(self.number), True  # Dynamo lets no program see a hash that is marked so

    def get_python_hash(self) -> int:
        return hash(self.number)

    def is_python_equal(self, other: object) -> bool:
        return self.number == other.number if isinstance(other, _Address) else super().is_python_equal(other)
