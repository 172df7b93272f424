"""Gives a source to a function or class that Dynamo reached without one.

Dynamo guards a value, and replays a write to it, by its source: the path to it from the call. What it reads through an
object that has none, such as a method of an object made during the call, it copies and takes for a constant.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import (
    AttrSource,
    DictGetItemSource,
    GetItemSource,
    GlobalSource,
    TypeDictSource,
    TypeMROSource,
    TypeSource,
    is_from_skip_guard_source,
)
from torch._dynamo.symbolic_convert import _import_module
from torch._guards import Source

from lampwork.frontend.dynamo.records import WRAPPED_FUNCTIONS


def is_guardable(source: Source | None) -> bool:
    return source is not None and not is_from_skip_guard_source(source)


def is_importable(module_name: str, scope: dict[str, Any]) -> bool:
    """Whether Dynamo finds these globals by that name. It keeps the first module that a name ever gave it."""
    return (
        getattr(sys.modules.get(module_name), "__dict__", None) is scope and vars(_import_module(module_name)) is scope
    )


class Sources:
    """Finds sources during one trace, starting from the classes that it has met."""

    def __init__(self) -> None:
        self._classes: dict[type, Source] = {}

    def note_class(self, kind: type, source: Source | None) -> None:
        if source is not None and is_guardable(source):
            self._classes.setdefault(kind, source)

    def find(self, tx: Any, value: Any) -> Source:
        """The source is guarded to lead to the value. With no path to it, the trace holds the value itself."""
        source = next(self._candidates(tx, value), None)
        source = source or GlobalSource(tx.output.install_global_by_id("___lampwork", value))
        is_function = isinstance(value, types.FunctionType)
        install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH if is_function else GuardBuilder.ID_MATCH))
        return source

    def _candidates(self, tx: Any, value: Any) -> Iterator[Source]:
        if isinstance(value, types.ModuleType):
            if is_importable(value.__name__, vars(value)):
                yield tx.import_source(value.__name__)
            return
        for kind, source in self._classes.items():
            yield from _within(kind, source, value)
        if (module := sys.modules.get(value.__module__)) is not None and is_importable(value.__module__, vars(module)):
            name = value.__qualname__.partition(".")[0]
            if (outer := vars(module).get(name)) is value:
                yield AttrSource(tx.import_source(value.__module__), name)
            elif isinstance(outer, type):
                yield from _within(outer, AttrSource(tx.import_source(value.__module__), name), value)


def _within(kind: type, source: Source, value: Any) -> Iterator[Source]:
    """Where a class has the value: as itself, its metaclass, a base, or a member of one of those."""
    for position, base in enumerate(kind.__mro__):
        if base is value:
            yield GetItemSource(TypeMROSource(source), position) if position else source
        for name, member in vars(base).items():
            parts = [part for part in WRAPPED_FUNCTIONS.get(type(member), ()) if getattr(member, part) is value]
            if member is value or parts:
                holder = GetItemSource(TypeMROSource(source), position) if position else source
                item = DictGetItemSource(TypeDictSource(holder), name)
                yield AttrSource(item, parts[0]) if parts else item
    if type(kind) is not type:
        yield from _within(type(kind), TypeSource(source), value)
