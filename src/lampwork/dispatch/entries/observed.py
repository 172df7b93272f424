"""A trace's observations as one step of its entry.

The step's inputs are the classes, modules and functions. Its literal has their names and arguments, and a digest of
each thing that was found, so that an environment variable's value is never stored.
"""

from __future__ import annotations

import enum
import hashlib
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from lampwork.dispatch.entries.fingerprints import fingerprint, is_lasting
from lampwork.frontend.dynamo.observations import Depth, Lookups, Observations, Query, Watch
from lampwork.frontend.dynamo.records import is_fixed
from lampwork.support.pytorch.literals import Inexpressible, encode, is_literal

if TYPE_CHECKING:
    from lampwork.dispatch.entries.entry_builder import EntryBuilder


def write_observations(builder: EntryBuilder, observations: Observations) -> None:
    if not (observations.lookups or observations.queries):
        return
    watch = Watch(observations.lookups.values(), observations.queries)
    locator, inputs, lookups, queries = _Locator(builder, watch), [], [], []
    for one, found in watch.found:
        if (step := locator.find(one.owner)) is not None:
            inputs.append(step)
            lookups.append((" ".join(sorted(one.names)), " ".join(sorted(one.by_value)), _digests(found)))
        elif not _is_generated(one.owner):
            raise Inexpressible(f"it looks into {one.owner!r}, which cannot be found from what was called")
    for query, answer in watch.answers:
        inputs += map(locator.require, (query.function, *query.arguments, *dict(query.keywords).values()))
        queries.append((len(query.arguments), tuple(dict(query.keywords)), _digest(answer)))
    builder.check("observed", tuple(inputs), tuple(lookups), tuple(queries))


def _is_generated(owner: Any) -> bool:
    """The globals of generated code, or the class of a graph that Dynamo made of a branch."""
    return type(owner) is dict or (isinstance(owner, type) and issubclass(owner, fx.GraphModule))


def watch_again(inputs: Sequence[Any], lookups: Sequence[Any], queries: Sequence[Any]) -> Watch | str:
    """Makes the stored observations again in this process. Returns a `Watch`, or else says what has changed."""
    objects = iter(inputs)
    made = [Lookups(next(objects), set(names.split()), set(by_value.split())) for names, by_value, _ in lookups]
    for one, (_, _, digests) in zip(made, lookups, strict=True):
        if isinstance(one.owner, types.ModuleType):  # a package may define a name at its first use
            for name, _ in digests:
                getattr(one.owner, name, None)
    asked = [
        Query(next(objects), tuple(itertools.islice(objects, count)), tuple((name, next(objects)) for name in names))
        for count, names, _ in queries
    ]
    watch = Watch(made, asked)
    for (one, found), (_, _, digests) in zip(watch.found, lookups, strict=True):
        if changed := set(_digests(found)).symmetric_difference(digests):
            return f"{one.describe(min(changed)[0])} changed"
    for (query, answer), (_, _, digest) in zip(watch.answers, queries, strict=True):
        if _digest(answer) != digest:
            return f"{query} changed"
    return watch


def _digests(found: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((name, _digest(found[name])) for name in sorted(found))


def _digest(value: Any) -> str:
    if type(value) is Depth:
        return str(value.depth)
    if type(value) is types.FunctionType and is_fixed(value.__code__):
        return value.__name__  # Dynamo wraps a few of torch's when it is imported, and keeps their names
    if type(value) in (staticmethod, classmethod, property):
        return f"{type(value).__name__} {_digest(value.fget if type(value) is property else value.__func__)}"
    if is_literal(value):
        return hashlib.sha256(repr(encode(value)).encode()).hexdigest()[:16]
    name = fingerprint(value)
    return name if is_lasting(name) else type(value).__qualname__


class _Locator:
    """Finds a step for an object that Dynamo may have reached with no path."""

    def __init__(self, builder: EntryBuilder, watch: Watch) -> None:
        self._builder, self._watch = builder, watch
        known = list(builder.values_outside_dynamo())
        self._steps = {id(value): step for step, value in reversed(known)}
        self._instances = {id(type(value)): step for step, value in known}
        self._sought: set[int] = set()

    def require(self, value: Any) -> int:
        if is_literal(value):
            return self._builder.read("literal", (), value)
        if (step := self.find(value)) is None:
            raise Inexpressible(f"it asks about {value!r}, which cannot be found from what was called")
        return step

    def find(self, value: Any) -> int | None:
        if id(value) not in self._steps and id(value) not in self._sought:
            self._sought.add(id(value))
            for step in self._candidates(value):
                if self._builder.values[step] is value:
                    self._steps[id(value)] = step
                    break
        return self._steps.get(id(value))

    def _candidates(self, value: Any) -> Iterator[int]:
        read = self._builder.read
        if value is type(None):
            yield read("type", (self.require(None),))
        if id(value) in self._instances:
            yield read("type", (self._instances[id(value)],))
        if type(value) is dict:
            if (module := sys.modules.get(value.get("__name__", ""))) is not None:
                yield read("vars", (self.require(module),))
            return
        if isinstance(value, types.ModuleType):
            if sys.modules.get(value.__name__) is value:
                yield read("module", (), value.__name__)
            return
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            yield read("attr", (self.require(type(value)),), value.name)
        module, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__name__", "")
        if module is not None and vars(module).get(name) is value:
            yield read("attr", (self.require(module),), name)
        for lookups, found in self._watch.found:
            yield from self._within(lookups.owner, found, value)

    def _within(self, owner: Any, found: dict[str, Any], value: Any) -> Iterator[int]:
        """Yields a step that reaches the value as the metaclass, a base or an attribute of `owner`."""
        read, bases = self._builder.read, owner.__mro__ if isinstance(owner, type) else ()
        routes: list[list[tuple[Any, ...]]] = [[("type",)]] if type(owner) is value else []
        routes += ([("attr", "__mro__"), ("item", n)] for n, base in enumerate(bases) if base is value)
        routes += ([("attr", name)] for name, one in found.items() if one is value and type(owner) is not dict)
        if routes and (step := self.find(owner)) is not None:
            for operation, *literals in routes[0]:
                step = read(operation, (step,), *literals)
            yield step
