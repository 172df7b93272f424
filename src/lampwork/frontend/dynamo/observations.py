"""What a trace read that Dynamo has no guard for, and a check that it is still so. None of this imports Dynamo.

There are two kinds. A name that was looked up in a class, a module or a dict of globals must stay absent, or stay what
it was. A query, such as `os.environ.get("HOME")` or `issubclass(Box, Sized)`, must give the same answer.
"""

from __future__ import annotations

import itertools
import operator
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lampwork.support.pytorch.literals import NUMPY_SCALARS

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
_IMMUTABLE_TYPE = 1 << 8
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, *NUMPY_SCALARS)


def is_constant(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) in (tuple, frozenset) and all(map(is_constant, value)))


def is_code(value: Any) -> bool:
    """A function, a class or a descriptor. Dynamo guards other values when it reads them, but not always these."""
    kind = type(value)
    return issubclass(kind, type | types.BuiltinFunctionType) or hasattr(kind, "__get__")


def getenv(name: str) -> str | None:
    return os.environ.get(name)


def order_of_set(*members: Any) -> tuple[Any, ...]:
    return tuple(set(members))


class Query(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def ask(self) -> Any:
        return self.function(*self.arguments, **dict(self.keywords))

    def __str__(self) -> str:
        if self.function is getenv:
            return f"the environment variable {self.arguments[0]}"
        shown = (getattr(argument, "__name__", None) or repr(argument) for argument in self.arguments)
        return f"{self.function.__name__}({', '.join(shown)})"


class Depth(NamedTuple):
    """Stands for a value that Dynamo guards: how far up the bases it was found."""

    depth: int


@dataclass
class Lookups:
    owner: Any
    """A class, a dict, or an object that keeps its attributes in one."""
    names: set[str] = field(default_factory=set)
    """The names whose presence matters. The value matters too if it is code."""
    by_value: set[str] = field(default_factory=set)
    """The names among those whose value always matters."""

    def namespaces(self) -> list[Mapping[str, Any]]:
        if isinstance(self.owner, type):
            return [vars(base) for base in self.owner.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE]
        return [self.owner if type(self.owner) is dict else vars(self.owner)]

    def found(self) -> dict[str, Any]:
        """Each name that is present, with its value or its `Depth`."""
        return {
            name: space[name] if name in self.by_value or is_code(space[name]) else Depth(depth)
            for depth, space in reversed(list(enumerate(self.namespaces())))
            for name in self.names & space.keys()
        }

    def describe(self, name: str) -> str:
        if type(self.owner) is dict:
            return f"the global {name}"
        return f"{getattr(self.owner, '__name__', None) or self.owner}.{name}"


class Observations:
    """The observations of one trace."""

    def __init__(self) -> None:
        self.lookups: dict[int, Lookups] = {}
        self.queries: dict[Query, None] = {}

    def look_up(self, owner: Any, names: Iterable[str], *, by_value: bool = False) -> None:
        if (lookups := self.lookups.get(id(owner))) is None:
            lookups = self.lookups[id(owner)] = Lookups(owner)
        lookups.names.update(names)
        lookups.by_value.update(names if by_value else ())

    def ask(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.queries[query := Query(function, arguments, tuple(keywords.items()))] = None
        return query.ask()


class Watch:
    """Checks at each call that the observations hold as they do now."""

    def __init__(self, lookups: Iterable[Lookups], queries: Iterable[Query]) -> None:
        self.found = [(one, one.found()) for one in lookups]
        self.answers = [(query, query.ask()) for query in queries]
        self._quick = self._prepare()

    def holds(self, *_: Any) -> bool:
        return self.names_hold() and self.answers_hold()

    def names_hold(self, *_: Any) -> bool:
        """Its answer can change only when one of `namespaces` does."""
        if not self._quick():
            if any(self._changed_names()):
                return False
            self._quick = self._prepare()  # something that does not matter has changed
        return True

    def answers_hold(self) -> bool:
        return not (self.answers and any(self._changed_answers()))

    @property
    def namespaces(self) -> list[Any]:
        """The classes and dicts that names were looked up in."""
        return [one.owner if isinstance(one.owner, type) else one.namespaces()[0] for one, _ in self.found]

    def change(self) -> str | None:
        return next(itertools.chain(self._changed_names(), self._changed_answers()), None)

    def _changed_names(self) -> Iterator[str]:
        for lookups, before in self.found:
            now = lookups.found()
            for name in sorted(before.keys() | now.keys()):
                if not _is_same(before.get(name, ABSENT), now.get(name, ABSENT)):
                    change = "was added" if name not in before else "changed" if name in now else "was deleted"
                    yield f"{lookups.describe(name)} {change}"

    def _changed_answers(self) -> Iterator[str]:
        for query, answer in self.answers:
            if not _is_same(query.ask(), answer):
                yield f"{query} changed"

    def _prepare(self) -> Callable[[], bool]:
        """A check with no loop in Python, which may fail needlessly.

        Most of the names that are looked up in a class are absent. Rather than look for each, it checks the class's
        number of names and its last one, since a dict adds each new key at its end.
        """
        bindings: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        classes: dict[int, Mapping[str, Any]] = {}
        absences: list[tuple[Mapping[str, Any], str]] = []
        for lookups, found in self.found:
            is_class = isinstance(lookups.owner, type)
            for owner in lookups.owner.__mro__ if is_class else (lookups.owner,):
                if is_class and owner.__flags__ & _IMMUTABLE_TYPE:
                    continue
                space = vars(owner) if is_class else lookups.namespaces()[0]
                for name in found.keys() & space.keys():
                    if type(found[name]) is not Depth:
                        bindings[id(owner), name] = space, name, space[name]
                if is_class:
                    classes[id(owner)] = space
                else:
                    absences += ((space, name) for name in lookups.names - found.keys())
        spaces, names, values = ([binding[part] for binding in bindings.values()] for part in range(3))
        lacking, lacked = ([absence[part] for absence in absences] for part in range(2))
        whole: list[Any] = [space for space in classes.values() if space]
        outline = [*map(len, whole), *map(next, map(reversed, whole))]

        def check() -> bool:
            try:
                return (
                    all(map(operator.is_, map(operator.getitem, spaces, names), values))
                    and not any(map(operator.contains, lacking, lacked))
                    and [*map(len, whole), *map(next, map(reversed, whole))] == outline
                )
            except (KeyError, RuntimeError):  # a name has gone, or another thread is changing a class
                return False

        return check


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is type(other) is types.FunctionType:  # what it closes over is guarded apart
        return one.__code__ is other.__code__
    if type(one) is type(other) is Depth:
        return bool(one == other)
    return is_constant(one) and is_constant(other) and repr(one) == repr(other)
