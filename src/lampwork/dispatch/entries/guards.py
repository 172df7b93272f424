"""Writes the guards of an entry: for each assumption, checks that it stays as it is in the traced call."""

from __future__ import annotations

import enum
import json
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lampwork.dispatch.entries.entry_builder import EntryBuilder, is_own_attribute
from lampwork.dispatch.entries.fingerprints import THIS_PROCESS, Fingerprints, is_lasting
from lampwork.dispatch.entries.methods import guard_methods
from lampwork.dispatch.entries.observed import write_observations
from lampwork.dispatch.entries.operations import CHECKS
from lampwork.frontend.dynamo.records import Assumption, Path, is_part_of_dynamo
from lampwork.support.pytorch import process_groups
from lampwork.support.pytorch.literals import Inexpressible, Literal, is_literal
from lampwork.support.pytorch.state import MODULE_MEMBERS, THREADS, TensorFacts, global_settings

if TYPE_CHECKING:
    from lampwork.frontend.dynamo.traces import Trace

_LOWEST_ADDRESS = 1 << 16
_DEEPEST_CONSTANT = 4


def write_guards(builder: EntryBuilder, traced: Trace) -> None:
    fixed_threads = any("get_num_threads" in code.co_names for code in traced.code)
    settings = {name: value for name, value in global_settings().items() if fixed_threads or name != THREADS}
    builder.check("settings", (), json.dumps(settings, sort_keys=True))

    # Entries of one function mostly differ in their arguments, so those come first and a miss is quick.
    aspects, assumptions = Aspects(builder), traced.assumptions()
    aspects.avoid_dynamo(assumptions)
    on_arguments = [_concerns_arguments(assumption.path) for assumption in assumptions]
    for first in (True, False):
        group = [one for one, concerned in zip(assumptions, on_arguments, strict=True) if concerned is first]
        for assumption in group:
            if assumption.aspect != "truth":
                aspects.keep(assumption)
        aspects.check_tensors()
        for assumption in group:
            if assumption.aspect == "truth":
                aspects.keep(assumption)

    aspects.check_tensor_keys()
    aspects.check_addresses()
    guard_methods(builder, traced.code, aspects.function, aspects.tie)
    write_observations(builder, traced.observations)
    if (ranks := process_groups.assumed(traced.code, builder.values)) is not None:
        builder.check("ranks", (), *ranks)
    for name in traced.untraced():
        aspects.tie(f"{name} was not traced")


def _concerns_arguments(path: Path) -> bool:
    return (
        all(map(_concerns_arguments, path.inputs)) if path.inputs else path.operation in ("args", "kwargs", "literal")
    )


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()


def _integers(literal: Literal) -> Iterator[int]:
    if type(literal) is int:
        yield literal
    for part in literal if type(literal) is tuple else ():
        yield from _integers(part)


def _looks_up_as_a_module(kind: Any) -> bool:
    look_ups = kind.__getattribute__, getattr(kind, "__getattr__", None)
    return look_ups == (object.__getattribute__, torch.nn.Module.__getattr__)


class Aspects:
    """A method for each aspect of a value that a trace can assume. It takes the value's step and the details."""

    def __init__(self, builder: EntryBuilder) -> None:
        self._builder = builder
        self._line = ""
        self._tensors: dict[int, int] = {}
        self._addresses: dict[int, int] = {}
        self._tensor_keys: list[int] = []
        self._aliases: set[int] = set()
        self._fingerprint = Fingerprints()
        self._dynamos: dict[Path, bool] = {}

    def keep(self, assumption: Assumption) -> None:
        self._line = assumption.line
        if not self._is_dynamos(assumption.path):
            getattr(self, assumption.aspect)(self._builder.follow(assumption.path), *assumption.details)

    def avoid_dynamo(self, assumptions: Sequence[Assumption]) -> None:
        """Dynamo guards an object by the first path that it met. If that led through its own code, take the other."""
        for assumption in (one for one in assumptions if one.aspect == "alias"):
            theirs, ours = sorted((assumption.path, *assumption.details), key=self._is_dynamos, reverse=True)
            if self._is_dynamos(theirs) and not self._is_dynamos(ours):
                self._builder.redirect(theirs, ours)
                self._dynamos[theirs], self._line = False, assumption.line
                self.identity(self._builder.follow(ours))

    def tie(self, reason: str) -> None:
        """The trace relied on something that no other process can check."""
        self._builder.check("process", (), THIS_PROCESS, reason)

    def check_tensors(self) -> None:
        """Two arguments that were different tensors must not become one, since the code may have asked."""
        if self._tensors:
            self._builder.check("distinct", tuple(self._tensors.values()))

    def check_tensor_keys(self) -> None:
        """A key that is known to be some other tensor, as those of an optimizer's state are, needs no identity."""
        for step in self._tensor_keys:
            if step not in self._aliases:
                self.identity(step)

    def check_addresses(self) -> None:
        """Keys that differed must go on differing, from each other and from any number that came from outside."""
        if len(self._addresses) > 1:
            self._builder.check("apart", tuple(self._addresses.values()))
        constants = self._builder.compared_constants() if self._addresses else ()
        if numbers := frozenset(one for part in constants for one in _integers(part) if one >= _LOWEST_ADDRESS):
            for address, step in self._addresses.items():
                if address in numbers:
                    self.address(step, is_read=True)
                else:
                    self._builder.check(
                        "lacks", (self._builder.read("literal", (), numbers), self._builder.read("id", (step,)))
                    )

    def address(self, step: int, is_read: bool) -> None:
        if is_read:
            self.identity(step)
            self.tie("it computes with the id of an object")
        if (first := self._addresses.setdefault(id(self._value(step)), step)) != step:
            self._builder.check("alias", (step, first), line=self._line)

    def type(self, step: int) -> None:
        self._check("type_is", step, self._fingerprint(type(self._value(step))))

    def identity(self, step: int) -> None:
        if process_groups.is_group(self._value(step)):
            self.group(step)
        else:
            self._check("is", step, self._fingerprint(self._value(step)))

    def group(self, step: int) -> None:
        """A process group has the same name in every process. The check of "ranks" says what that name stands for."""
        if not process_groups.is_group(self._value(step)):
            raise Inexpressible(f"it uses a {type(self._value(step)).__qualname__}")
        self.type(step)
        self.value(self._builder.read("attr", (step,), "group_name"))

    def code(self, step: int) -> None:
        """A function may be made anew at each call, as a closure is. What it closes over is guarded apart."""
        is_function = isinstance(self._value(step), types.FunctionType)
        self.identity(self._builder.read("attr", (step,), "__code__") if is_function else step)

    def function(self, step: int) -> None:
        """Its code, and those of its defaults and cells that Dynamo has not looked at."""
        function, read = self._value(step), self._builder.read
        self._line = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        self.code(step)
        for field in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(function, field)) and not self._builder.has_read(defaults):
                self._constant(read("attr", (step,), field))
        for position, cell in enumerate(function.__closure__ or ()):
            if not self._builder.has_read(cell) and not _is_empty(cell):
                cells = read("attr", (step,), "__closure__")
                self._constant(read("attr", (read("item", (cells,), position),), "cell_contents"))

    def value(self, step: int) -> None:
        value = self._value(step)
        if isinstance(value, types.CodeType | type | enum.Enum):
            self.identity(step)
        elif type(value) in (tuple, list) and not is_literal(value):
            self.length(step)
            for position in range(len(value)):
                self.value(self._builder.read("item", (step,), position))
        else:
            self._check("equals", step, value)

    def presence(self, step: int) -> None:
        self._check("not_none", step)

    def no_hooks(self, step: int) -> None:
        self._check("no_hooks", step)

    def length(self, step: int) -> None:
        value = self._value(step)
        if not isinstance(value, dict):
            self.type(step)
        self._check("length", step, dict.__len__(value) if isinstance(value, dict) else len(value))

    def keys(self, step: int) -> None:
        """Guards a dict's keys and their order, which decides the order of a loop over them."""
        if not isinstance(self._value(step), dict):
            raise Inexpressible(f"it depends on the order of a {type(self._value(step)).__qualname__}")
        keys = tuple(dict.keys(self._value(step)))
        if keys and is_literal(keys):
            self._check("keys_are", step, keys)
            return
        self.length(step)
        for position, key in enumerate(keys):
            guard = self._tensor_keys.append if isinstance(key, torch.Tensor) else self.identity
            (self.value if is_literal(key) else guard)(self._builder.read("key_at", (step,), position))

    def mapping_keys(self, step: int) -> None:
        self.value(self._builder.read("keys", (step,)))

    def attribute(self, step: int, name: str) -> None:
        owner = self._value(step)
        present = hasattr(owner, name)
        if is_own_attribute(owner, name):
            self.own_attribute(step, name)
        elif not present and _looks_up_as_a_module(type(owner)) and not hasattr(type(owner), name):
            # Look where `Module.__getattr__` would, without the cost of its exception.
            self.type(step)
            self._check("has_attr", self._builder.read("type", (step,)), name, False)
            self.own_attribute(step, name)
            for members in MODULE_MEMBERS:
                self.member(self._builder.read("attr", (step,), members), name)
        else:
            self._check(
                "traced_has_attr" if self._builder.has_traced_look_up(owner) else "has_attr", step, name, present
            )

    def own_attribute(self, step: int, name: str) -> None:
        self.member(self._builder.read("vars", (step,)), name)

    def member(self, step: int, key: Any) -> None:
        operation = "contains" if CHECKS["contains"](self._value(step), key) else "lacks"
        if is_literal(key):
            self._check(operation, step, key)
        else:
            self._builder.check(operation, (step, self._builder.named(key)), line=self._line)

    def alias(self, step: int, other: Path) -> None:
        self._aliases.add(step)
        self._builder.check("alias", (step, self._builder.follow(other)), line=self._line)

    def tensor(self, step: int, shape: tuple[int | None, ...], strides: tuple[int | None, ...]) -> None:
        tensor = self._value(step)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Inexpressible(f"it takes a {type(tensor).__name__} with layout {tensor.layout}")
        first = self._tensors.setdefault(id(tensor), step)
        if first == step:
            self._check("tensor", step, *TensorFacts.of(tensor)._replace(shape=shape, strides=strides))
        else:
            self._builder.check("alias", (step, first), line=self._line)

    def very_tensor(self, step: int) -> None:
        """Assigning to its `data` can change all about a tensor but its identity."""
        self.identity(step)
        if type(tensor := self._value(step)) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            self.tensor(step, tuple(tensor.shape), tensor.stride())

    def truth(self, step: int) -> None:
        self._check("holds", step)

    def _constant(self, step: int, depth: int = 0) -> None:
        """Guards a value that Dynamo may have built into the trace as a constant, with no path to it."""
        value = self._value(step)
        if is_literal(value):
            self.value(step)
        elif is_lasting(self._fingerprint(value)):
            self.code(step)
        elif type(value) not in (tuple, list, dict):
            self.type(step)
        elif depth == _DEEPEST_CONSTANT or (type(value) is dict and not is_literal(tuple(value))):
            self.tie("a method holds a container that cannot be guarded")
        else:
            (self.keys if type(value) is dict else self.length)(step)
            for key in value if type(value) is dict else range(len(value)):
                self._constant(self._builder.read("item", (step,), key), depth + 1)

    def _is_dynamos(self, path: Path) -> bool:
        """Whether a path leads into Dynamo's code, such as its polyfills. That is fixed for a version of torch."""
        if (known := self._dynamos.get(path)) is None:
            value = self._value(self._builder.follow(path))
            name = value.__name__ if issubclass(type(value), types.ModuleType) else ""
            is_inside = is_part_of_dynamo(name) or (bool(path.inputs) and all(map(self._is_dynamos, path.inputs)))
            known = self._dynamos[path] = is_inside and not name.endswith(".config")
        return known

    def _value(self, step: int) -> Any:
        return self._builder.values[step]

    def _check(self, operation: str, step: int, *literals: Any) -> None:
        self._builder.check(operation, (step,), *literals, line=self._line)
