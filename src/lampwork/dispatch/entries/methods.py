"""Guards the traced code that Dynamo takes for granted.

That is chiefly the methods of an object made during the call, those reached through `super()`, and properties. They
seldom change while a process runs, but may well have been edited before the next one.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lampwork.dispatch.entries.entry_builder import EntryBuilder
from lampwork.frontend.dynamo.records import WRAPPED_FUNCTIONS, inner_code, is_fixed

_Route = tuple[tuple[str, Any], ...]
"""Reads, each an operation and its literal."""


def guard_methods(
    builder: EntryBuilder,
    traced: Iterable[types.CodeType],
    guard: Callable[[int], None],
    give_up: Callable[[str], None],
) -> None:
    """Code that cannot be found from anything that is guarded ties the entry to this process."""
    unguarded = {id(code): code for code in traced if not is_fixed(code)}
    pinned = builder.pinned()
    for step in pinned:
        value = builder.values[step]
        _strike(unguarded, value.__code__ if type(value) is types.FunctionType else value)

    seen: set[int] = set()
    for step in pinned:
        for route, function in _functions(builder.values[step], (), seen) if unguarded else ():
            if _strike(unguarded, function.__code__):
                found = functools.reduce(lambda owner, read: builder.read(read[0], (owner,), read[1]), route, step)
                guard(found)
    for code in unguarded.values():
        give_up(f"nothing guards the code of {code.co_name}")


def _strike(unguarded: dict[int, types.CodeType], code: Any) -> bool:
    """Strikes off a code object and those inside it, which its fingerprint covers. Returns whether any was there."""
    if type(code) is not types.CodeType:
        return False
    inner = set(inner_code(code))  # by value, since Dynamo may have traced an equal copy of one
    in_file = {key: one for key, one in unguarded.items() if one.co_filename == code.co_filename}
    struck = [key for key, one in in_file.items() if one is code or one in inner]
    for key in struck:
        del unguarded[key]
    return bool(struck)


def _functions(value: Any, route: _Route, seen: set[int]) -> Iterator[tuple[_Route, types.FunctionType]]:
    """The functions that a class or function holds, behind decorators too."""
    is_class = issubclass(type(value), type)
    if id(value) in seen or (is_class and route):
        return
    seen.add(id(value))
    if type(value) is types.FunctionType:
        yield route, value
        for position, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # the cell is empty
                reads = ("attr", "__closure__"), ("item", position), ("attr", "cell_contents")
                yield from _functions(cell.cell_contents, (*route, *reads), seen)
    elif is_class:
        for position, base in enumerate(value.__mro__):
            for name, member in list(vars(base).items()):
                reads = ("attr", "__mro__"), ("item", position), ("class_item", name)
                yield from _functions(member, (*route, *reads), seen)
    else:
        for name in WRAPPED_FUNCTIONS.get(type(value), ()):
            yield from _functions(getattr(value, name), (*route, ("attr", name)), seen)
