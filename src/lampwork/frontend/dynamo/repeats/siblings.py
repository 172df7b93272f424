"""Decides whether a module is like one that was traced: it is if it passes that one's guards."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.source import TypeSource
from torch._guards import ChainedSource, Guard, Source

from lampwork.frontend.dynamo.fixes.hooks import state_of, value_at
from lampwork.frontend.dynamo.guard_reader import ASPECTS
from lampwork.frontend.dynamo.missing_guards import guards_on_trusted_functions
from lampwork.support.pytorch.differences import guard_subject
from lampwork.support.pytorch.literals import encode, is_literal


class Unlike(Exception):
    """A trace does not hold for this call. The message says why."""


def _value(value: Any) -> Any:
    if is_literal(value):
        return encode(value)
    return (type(value), *map(_value, value)) if type(value) in (tuple, list) else id(value)


# For each aspect that a guard can be on, what two values must agree in.
_ASPECTS: dict[str, Callable[..., Any]] = {
    "type": lambda value: (type(value), isinstance(value, dict) and dict.__len__(value)),  # a dict may hold hooks
    "identity": id,
    "code": lambda value: id(value.__code__ if isinstance(value, types.FunctionType) else value),
    "value": _value,
    "presence": lambda value: value is None,
    "length": lambda value: (type(value), len(value)),
    "keys": lambda value: _value(list(dict.keys(value))),
    "mapping_keys": lambda value: _value(list(value.keys())),
    "attribute": hasattr,
    "own_attribute": lambda value, name: name in vars(value),
    "member": lambda value, key: key in value,
}


def path_to(source: Source | None) -> Iterator[Source]:
    """The source, and each that it is reached through."""
    while source is not None:
        yield source
        source = source.base if isinstance(source, ChainedSource) else None


class _Index:
    """The guards of a trace, under the name of every source that they are reached through."""

    def __init__(self) -> None:
        self.guards: defaultdict[str, list[Guard]] = defaultdict(list)
        self.count = 0
        self.values: dict[Source, Any] = {}

    def under(self, output: Any, root: Source) -> list[Guard]:
        for guard in itertools.islice(output.guards, self.count, None):
            self.count += 1
            for name in {source.name for source in path_to(guard.originating_source)}:
                self.guards[name].append(guard)
        return self.guards[root.name]


class Original:
    """A module that was traced, and all that the trace assumes about what is reached through it."""

    def __init__(self, output: Any, root: Source, ignored: set[Source]) -> None:
        """`ignored` are integers that the module only passed on."""
        self.output, self.root, self._index = output, root, state_of(output, _Index)
        trusted = [(one, variable) for one, variable in output.variable_tracker_cache.items() if self.owns(one)]
        for guard in guards_on_trusted_functions(output, trusted, self._index.under(output, root)):
            output.guards.add(guard, collect_debug_stack=False)
        self.guards = [guard for guard in self._index.under(output, root) if guard.originating_source not in ignored]
        self.typed = {guard.name for guard in self.guards if guard.create_fn_name() == "TYPE_MATCH"}
        self.ordered = [source for source in output.guard_on_key_order if self.owns(source)]
        self.numbers = [
            source for source, variable in trusted if source not in ignored and type(self.value(source)) in (int, float)
        ]

    def owns(self, source: Source | None) -> bool:
        return any(one.name == self.root.name for one in path_to(source))

    def value(self, source: Source) -> Any:
        return value_at(self.output, source, self._index.values)


class Sibling:
    """Another module, in the place of an original. Making one adds nothing to the trace, and may raise `Unlike`."""

    def __init__(self, original: Original, root: Source) -> None:
        self.original, self.root = original, root
        self._sources: dict[Source, Source] = {}
        self.tensors: list[Source] = []
        """Where the original has the tensors that its trace read."""
        self.objects: dict[int, tuple[Any, Any]] = {}
        """Each mutable object of the original's, with the one that takes its place."""
        self._taken: dict[int, int] = {}
        self._guards: list[Guard] = []
        self._followed: dict[Source, bool] = {}
        self._shared: dict[str, Source] = {}
        try:
            for guard in original.guards:
                self._check(guard)
            for source in original.ordered:
                self._compare("keys", source)
        except Unlike:
            raise
        except Exception as error:  # as with any guard, a path that cannot be followed is a failure
            raise Unlike(repr(error)) from None

    def source(self, source: Source) -> Source:
        """The same path, from the sibling."""
        if (found := self._sources.get(source)) is None:
            found = self._sources[source] = self._rebase(source)
        return found

    def value(self, source: Source) -> Any:
        return self.original.value(self.source(source))

    def add_guards(self) -> list[Source]:
        """Returns where the two have the very same object. Dynamo's guard that it stays so covers all that is in it."""
        output = self.original.output
        for guard in self._guards:
            check: Any = guard.create_fn
            if "source_b" in getattr(check, "keywords", ()):
                check = functools.partial(check, source_b=self.source(check.keywords["source_b"]))
            copy = Guard(self.source(guard.originating_source), check, user_stack=guard.user_stack)
            output.guards.add(copy, collect_debug_stack=False)
        output.guard_on_key_order.update(map(self.source, self.original.ordered))
        return list(self._shared.values())

    def _rebase(self, source: Source) -> Source:
        if source.name == self.original.root.name:
            return self.root
        parts = {name: part for name, part in vars(source).items() if isinstance(part, Source)}
        rebased = {name: self.source(part) for name, part in parts.items()}
        return source if rebased == parts else dataclasses.replace(source, **rebased)

    def _check(self, guard: Guard) -> None:
        (source, details), kind = guard_subject(guard), guard.create_fn_name()
        is_implied = self._follow(source)
        if kind == "TENSOR_MATCH":
            self.tensors.append(source)
            return
        if kind == "DUPLICATE_INPUT":
            if self.value(source) is not self.value(details["source_b"]):
                raise Unlike(f"{self.source(source).name} is another object")
        else:
            self._compare(ASPECTS[kind], source, *(details[name] for name in ("attr", "key") if name in details))
        if not is_implied:
            self._guards.append(guard)

    def _compare(self, aspect: str, source: Source, *details: Any) -> None:
        ours, theirs = self.value(source), self.original.value(source)
        if ours is not theirs and _ASPECTS[aspect](ours, *details) != _ASPECTS[aspect](theirs, *details):
            raise Unlike(f"{self.source(source).name} has another {aspect}")

    def _follow(self, source: Source) -> bool:
        """Pairs the objects on a path. Returns whether it leads through one that the two modules share."""
        if (known := self._followed.get(source)) is not None:
            return known
        is_shared = False
        if source.name != self.original.root.name:
            is_shared = self._follow(source.base)  # type: ignore[attr-defined]
        ours, theirs = self.value(source), self.original.value(source)
        if theirs in self.original.output.side_effects:
            if self.objects.setdefault(id(theirs), (theirs, ours))[1] is not ours:
                raise Unlike(f"{self.source(source).name} is not shared as the original's is")
            if self._taken.setdefault(id(ours), id(theirs)) != id(theirs):
                raise Unlike(f"{self.source(source).name} is shared, and the original's is not")
            if ours is theirs and not is_shared and hasattr(theirs, "__dict__") and not callable(theirs):
                is_shared, self._shared[source.name] = True, source
        is_shared = is_shared or (
            type(source) is TypeSource and ours is theirs and source.base.name in self.original.typed
        )
        self._followed[source] = is_shared
        return is_shared
