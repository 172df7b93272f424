"""Says why an entry does not apply to a call, in the terms of the user's code."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lampwork.dispatch.entries import operations
from lampwork.dispatch.entries.entry import Entry, Step
from lampwork.dispatch.entries.fingerprints import fingerprint
from lampwork.dispatch.entries.linker import LinkedEntry, Mismatch
from lampwork.frontend.dynamo.records import Call, Cause
from lampwork.support.pytorch.literals import decode
from lampwork.support.pytorch.state import MODULE_MEMBERS, TensorFacts, global_settings


def nearest_failure(entries: Sequence[LinkedEntry], call: Call, parameters: Sequence[str]) -> Cause | None:
    """The failed guard of the entry that comes nearest to applying."""
    ranked = []
    for linked in entries:
        registers, position = linked.interpreter.check(*call)
        if position is not None:
            values = {number: registers[register] for number, register in linked.registers.items()}
            failure, number = _Failure(linked.entry, values, call, parameters), linked.origins[position]
            # Tensors are checked after the other arguments, so an entry that fails on one has passed those.
            share = round(position / len(linked.interpreter.guards), 1)
            nearness = not failure.is_about_form(number), share, failure.is_about_tensors(number)
            ranked.append((nearness, failure, number, linked.watch))
    if not ranked:
        return None
    _, failure, number, watch = max(ranked, key=lambda one: one[0])
    return Cause(watch.change() or "") if watch and failure.is_observed(number) else failure.cause(number)


def mismatch_cause(entry: Entry, mismatch: Mismatch, call: Call, parameters: Sequence[str]) -> Cause:
    """Why an entry could not be linked."""
    failure = _Failure(entry, mismatch.values, call, parameters)
    return Cause(str(mismatch)) if failure.is_observed(mismatch.number) else failure.cause(mismatch.number)


class _Failure:
    def __init__(self, entry: Entry, values: Mapping[int, Any], call: Call, parameters: Sequence[str]) -> None:
        self._steps, self._values, self._call, self._parameters = entry.guards, values, call, parameters

    def cause(self, number: int) -> Cause:
        step = self._steps[number]
        if self.is_about_tensors(number):
            return self._tensor_cause(step.inputs)
        if step.operation in operations.READS or step.operation in operations.CONSTANTS:
            return Cause(f"{self._name(number)} no longer exists", self._line_that_uses(number))
        return Cause(self._reason(step), step.line or self._line_that_uses(*step.inputs))

    def is_about_tensors(self, number: int) -> bool:
        return self._steps[number].operation in ("tensor", "distinct")

    def is_observed(self, number: int) -> bool:
        return self._steps[number].operation == "observed"

    def is_about_form(self, number: int) -> bool:
        """Whether the arguments are passed another way, which says least about a call."""
        step = self._steps[number]
        return step.operation in ("keys_are", "length") and self._name(step.inputs[0]) in ("args", "kwargs")

    def _reason(self, step: Step) -> str:
        literals = [decode(one) for one in step.literals]
        if step.operation == "settings":
            now = global_settings()
            changes = [
                f"torch's {name.replace('_', ' ')} changed" + _from_to(old, now.get(name))
                for name, old in json.loads(literals[0]).items()
                if old != now.get(name)
            ]
            return "; ".join(changes) or "a default device is set"
        if step.operation == "ranks":
            return "this process's rank, or its process groups, changed"
        name, value = self._name(step.inputs[0]), self._value(step.inputs[0])
        match step.operation:
            case "type_is":
                return _type_change(name, literals[0].split()[1], fingerprint(type(value)).split()[1])
            case "is":
                return f"{name.removesuffix('.__code__')} was replaced"
            case "alias":
                return f"{name} is no longer the same object as {self._name(step.inputs[1])}"
            case "apart":
                return f"two of {', '.join(map(self._name, step.inputs))} are now the same object"
            case "equals":
                return f"{name} changed{_from_to(literals[0], value)}"
            case "length" if name in ("args", "kwargs"):
                kind = "positional" if name == "args" else "keyword"
                return f"the number of {kind} arguments changed{_from_to(literals[0], len(value))}"
            case "length" if hasattr(value, "__len__"):
                return f"the length of {name} changed{_from_to(literals[0], len(value))}"
            case "keys_are" if isinstance(value, dict):
                return _key_change(name, literals[0], tuple(value))
            case "lacks" | "contains" | "has_attr" | "traced_has_attr":
                had = step.operation == "contains" or literals[1:] == [True]
                member = repr(literals[0]) if literals else self._name(step.inputs[1])
                return f"{name} {'no longer' if had else 'now'} has {member}"
            case "no_hooks":
                return f"{name} now has a hook"
            case "holds":
                return f"{name} no longer holds"
        return f"{name} changed to {reprlib.repr(value)}"

    def _tensor_cause(self, tensors: Sequence[int]) -> Cause:
        seen: dict[int, str] = {}
        for step in self._steps:
            if step.operation != "tensor" or step.inputs[0] not in tensors:
                continue
            name, value = self._name(step.inputs[0]), self._value(step.inputs[0])
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
                return Cause(f"{name} is no longer a dense tensor", step.line)
            if difference := TensorFacts(*map(decode, step.literals)).difference(TensorFacts.of(value)):
                fact, old, new = difference
                change = f"from {old} to {new}".replace("None", "?")
                return Cause(f"the {fact.replace('_keys', ' keys')} of {name} changed {change}", step.line)
            if seen.setdefault(id(value), name) != name:
                return Cause(f"{name} is now the same tensor as {seen[id(value)]}", step.line)
        return Cause("a tensor changed")

    def _value(self, number: int) -> Any:
        return self._values[number]

    def _line_that_uses(self, *numbers: int) -> str:
        """The user's line for a step that has none: that of a check on the step, or else on its inputs."""
        lines = (step.line for step in self._steps if step.line and not set(step.inputs).isdisjoint(numbers))
        sources = [one for number in numbers for one in self._steps[number].inputs]
        return next(lines, "") or (self._line_that_uses(*sources) if sources else "")

    def _name(self, number: int) -> str:
        step = self._steps[number]
        inputs = [self._name(one) for one in step.inputs]
        literals = [decode(one) for one in step.literals]
        root = self._steps[step.inputs[0]].operation if step.inputs else None
        match step.operation, literals:
            case "target", _:
                target = self._call.target
                return "self" if isinstance(target, torch.nn.Module) else getattr(target, "__name__", "the function")
            case "attr", ["__self__"] if root == "target":
                return "self"
            case "item", [int(position)] if root == "args" and position < len(self._parameters):
                return self._parameters[position]
            case "dict_item", [str(key)] if root in ("kwargs", "globals", "builtins"):
                return key
            case "dict_item", [str(key)] if root == "vars" or inputs[0].rpartition(".")[2] in MODULE_MEMBERS:
                return f"{inputs[0] if root == 'vars' else inputs[0].rpartition('.')[0]}.{key}"
            case "attr" | "plain_attr" | "traced_attr" | "class_item", [name]:
                return f"{inputs[0]}.{name}"
            case "item" | "dict_item" | "list_item", _:
                return f"{inputs[0]}[{', '.join([*inputs[1:], *map(repr, literals)])}]"
            case "vars" | "as_tensor", _:
                return inputs[0]
            case "size" | "stride" | "storage_offset", _:
                return f"{inputs[0]}.{step.operation}({', '.join(map(repr, literals))})"
            case "module", [name]:
                return str(name)
            case "literal", [value]:
                return repr(value)
        if not step.operation.isidentifier() or step.operation in ("and", "or"):
            return f"({f' {step.operation} '.join(inputs)})"
        return f"{step.operation}({', '.join([*inputs, *map(repr, literals)])})" if inputs else step.operation


def _type_change(name: str, old: str, new: str) -> str:
    """Takes the full names of two classes, and shows as much of them as tells them apart."""
    if old == new:
        return f"the class of {name}, {new}, was defined again or has other methods"
    short = [one.rpartition(".")[2] for one in (old, new)]
    return "the type of {} changed from {} to {}".format(name, *((old, new) if short[0] == short[1] else short))


def _key_change(name: str, old: Sequence[Any], new: Sequence[Any]) -> str:
    what = "the keyword arguments" if name == "kwargs" else f"the keys of {name}"
    added, removed = ([key for key in one if key not in other] for one, other in ((new, old), (old, new)))
    changes = [f"{verb} {reprlib.repr(keys)}" for verb, keys in (("gained", added), ("lost", removed)) if keys]
    return f"{what} {' and '.join(changes) or 'are in another order'}"


def _from_to(old: Any, new: Any) -> str:
    return "" if isinstance(old, dict) else f" from {reprlib.repr(old)} to {reprlib.repr(new)}"
