"""Writes the guards of an entry: for each assumption, checks that it stays as it is in the traced call."""

from __future__ import annotations

import enum
import json
import types
from collections.abc import Sequence
from typing import Any

import torch

from lampwork.capture.draft import Draft, is_own_attribute
from lampwork.capture.fingerprints import fingerprint
from lampwork.capture.literals import is_literal
from lampwork.capture.operations import CHECKS
from lampwork.compat.state import MODULE_MEMBERS, THREADS, TensorFacts, global_settings
from lampwork.compat.tracing import Assumption, Inexpressible, Path


def write_guards(draft: Draft, assumptions: Sequence[Assumption], *, fixed_threads: bool) -> None:
    settings = {name: value for name, value in global_settings().items() if fixed_threads or name != THREADS}
    draft.check("settings", (), json.dumps(settings, sort_keys=True))

    # Entries of one function mostly differ in their arguments, so those come first and a miss is quick.
    aspects = Aspects(draft)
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


def _concerns_arguments(path: Path) -> bool:
    return (
        all(map(_concerns_arguments, path.inputs)) if path.inputs else path.operation in ("args", "kwargs", "literal")
    )


def _looks_up_as_a_module(kind: Any) -> bool:
    look_ups = kind.__getattribute__, getattr(kind, "__getattr__", None)
    return look_ups == (object.__getattribute__, torch.nn.Module.__getattr__)


class Aspects:
    """A method for each aspect of a value that a trace can assume. It takes the value's step and the details."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._line = ""
        self._tensors: dict[int, int] = {}

    def keep(self, assumption: Assumption) -> None:
        self._line = assumption.line
        getattr(self, assumption.aspect)(self._draft.follow(assumption.path), *assumption.details)

    def check_tensors(self) -> None:
        """Two arguments that were different tensors must not become one, since the code may have asked."""
        if self._tensors:
            self._draft.check("distinct", tuple(self._tensors.values()))

    def type(self, step: int) -> None:
        self._check("type_is", step, fingerprint(type(self._value(step))))

    def identity(self, step: int) -> None:
        self._check("is", step, fingerprint(self._value(step)))

    def code(self, step: int) -> None:
        """A function may be made anew at each call, as a closure is. What it closes over is guarded apart."""
        is_function = isinstance(self._value(step), types.FunctionType)
        self.identity(self._draft.read("attr", (step,), "__code__") if is_function else step)

    def value(self, step: int) -> None:
        value = self._value(step)
        if isinstance(value, types.CodeType | type | enum.Enum):
            self.identity(step)
        elif type(value) in (tuple, list) and not is_literal(value):
            self.length(step)
            for position in range(len(value)):
                self.value(self._draft.read("item", (step,), position))
        else:
            self._check("equals", step, value)

    def presence(self, step: int) -> None:
        self._check("not_none", step)

    def length(self, step: int) -> None:
        value = self._value(step)
        if not isinstance(value, dict):
            self.type(step)
        self._check("length", step, dict.__len__(value) if isinstance(value, dict) else len(value))

    def keys(self, step: int) -> None:
        """Their order too, since it decides the order of a loop over them."""
        if not isinstance(self._value(step), dict):
            raise Inexpressible(f"it depends on the order of a {type(self._value(step)).__qualname__}")
        keys = tuple(dict.keys(self._value(step)))
        if keys and is_literal(keys):
            self._check("keys_are", step, keys)
            return
        self.length(step)
        for position, key in enumerate(keys):
            (self.value if is_literal(key) else self.identity)(self._draft.read("key_at", (step,), position))

    def mapping_keys(self, step: int) -> None:
        self.value(self._draft.read("keys", (step,)))

    def attribute(self, step: int, name: str) -> None:
        owner = self._value(step)
        present = hasattr(owner, name)
        if is_own_attribute(owner, name):
            self.own_attribute(step, name)
        elif not present and _looks_up_as_a_module(type(owner)) and not hasattr(type(owner), name):
            # Look where `Module.__getattr__` would, without the cost of its exception.
            self.type(step)
            self._check("has_attr", self._draft.read("type", (step,)), name, False)
            self.own_attribute(step, name)
            for members in MODULE_MEMBERS:
                self.member(self._draft.read("attr", (step,), members), name)
        else:
            self._check("traced_has_attr" if self._draft.has_traced_look_up(owner) else "has_attr", step, name, present)

    def own_attribute(self, step: int, name: str) -> None:
        self.member(self._draft.read("vars", (step,)), name)

    def member(self, step: int, key: Any) -> None:
        operation = "contains" if CHECKS["contains"](self._value(step), key) else "lacks"
        if is_literal(key):
            self._check(operation, step, key)
        else:
            self._draft.check(operation, (step, self._draft.named(key)), line=self._line)

    def alias(self, step: int, other: Path) -> None:
        self._draft.check("alias", (step, self._draft.follow(other)), line=self._line)

    def tensor(self, step: int, shape: tuple[int | None, ...], strides: tuple[int | None, ...]) -> None:
        tensor = self._value(step)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Inexpressible(f"it takes a {type(tensor).__name__} with layout {tensor.layout}")
        first = self._tensors.setdefault(id(tensor), step)
        if first == step:
            self._check("tensor", step, *TensorFacts.of(tensor)._replace(shape=shape, strides=strides))
        else:
            self._draft.check("alias", (step, first), line=self._line)

    def truth(self, step: int) -> None:
        self._check("holds", step)

    def _value(self, step: int) -> Any:
        return self._draft.values[step]

    def _check(self, operation: str, step: int, *literals: Any) -> None:
        self._draft.check(operation, (step,), *literals, line=self._line)
