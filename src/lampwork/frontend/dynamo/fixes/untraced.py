"""What a function that Dynamo does not trace may read, judged from the names in its code."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lampwork.frontend.dynamo.observations import ABSENT, is_code
from lampwork.frontend.dynamo.records import is_fixed


class Read(NamedTuple):
    owner: Any
    """A module, a class, a dict of globals, or None for a variable of an enclosing function."""
    name: str
    value: Any

    @property
    def is_state(self) -> bool:
        """Whether it is data that the program may change, rather than code or one of torch's or Python's constants."""
        if is_code(self.value) or issubclass(type(self.value), types.ModuleType | _OPERATORS):
            return False
        module = self.owner.__module__ if isinstance(self.owner, type) else getattr(self.owner, "__name__", "")
        return not (self.name.startswith("__") or module.partition(".")[0] in ("torch", "math", "builtins"))


_OPERATORS = torch._ops.OperatorBase | torch._ops.OpOverloadPacket | torch.library.CustomOpDef


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> frozenset[str]:
    inner = (names_in(constant) for constant in code.co_consts if type(constant) is types.CodeType)
    return frozenset(code.co_names).union(*inner)


def reads_of(function: Any) -> Iterator[Read]:
    """Yields what a function may read. It follows calls to the user's functions, but not to torch's."""
    waiting = [function]
    seen: set[object] = set()
    for one in waiting:
        one = getattr(one, "__func__", one)
        if type(one) is types.FunctionType and one not in seen and not (seen and is_fixed(one.__code__)):
            seen.add(one)
            for read in _own_reads(one):
                yield read
                waiting.append(read.value)


def _own_reads(function: types.FunctionType) -> Iterator[Read]:
    names, scope = sorted(names_in(function.__code__)), function.__globals__
    reads = [
        Read(scope, name, scope[name]) for name in names if name in scope and name in _globals_in(function.__code__)
    ]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            reads.append(Read(None, name, cell.cell_contents))
    owners: set[int] = set()
    for read in reads:
        if issubclass(type(owner := read.value), types.ModuleType | type) and id(owner) not in owners:
            owners.add(id(owner))
            found = ((name, inspect.getattr_static(owner, name, ABSENT)) for name in names)
            reads += (Read(owner, name, value) for name, value in found if value is not ABSENT)
    yield from reads


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    inner = (_globals_in(constant) for constant in code.co_consts if type(constant) is types.CodeType)
    own = (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    return frozenset(own).union(*inner)


def state_read_by(function: Any) -> str | None:
    return next((read.name for read in reads_of(function) if read.is_state), None)
