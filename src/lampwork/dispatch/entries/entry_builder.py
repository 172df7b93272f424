"""An entry while it is being written."""

from __future__ import annotations

import enum
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lampwork.dispatch.entries import operations
from lampwork.dispatch.entries.entry import Entry, Step
from lampwork.frontend.dynamo.records import Call, Path, is_part_of_dynamo
from lampwork.support.pytorch.literals import Inexpressible, Literal, encode

_DROPPED_IF_UNUSED = {*operations.CONSTANTS, *operations.READS, *operations.BUILDS, "globals"}


class EntryBuilder:
    """Each read among the guards is made at once on the traced call, so its value is at hand, and is written once."""

    def __init__(self, call: Call, scope: dict[str, Any], traced_code: Iterable[types.CodeType]) -> None:
        self._traced_code = set(map(id, traced_code))
        self.values: list[Any] = [*call, scope]
        self._guards = [Step(name) for name in (*operations.ARGUMENTS, "globals")]
        self._recipe: list[Step] = []
        self._written: dict[Any, int] = {step[:3]: number for number, step in enumerate(self._guards)}
        self._paths: dict[Path, int] = {}

    def follow(self, path: Path) -> int:
        if (number := self._paths.get(path)) is None:
            number = self._paths[path] = self.read(path.operation, tuple(map(self.follow, path.inputs)), *path.literals)
        return number

    def redirect(self, path: Path, to: Path) -> None:
        """Has one path stand for another that leads to the same object, before anything has followed it further."""
        self._paths[path] = self.follow(to)

    def read(self, operation: str, inputs: tuple[int, ...], *literals: Any) -> int:
        """The number of a value as it is before the graph runs."""
        if operation == "attr" and literals == ("__dict__",) and isinstance(self.values[inputs[0]], torch.nn.Module):
            return self.read("vars", inputs)
        operation, inputs = self._quickest(operation, inputs, literals)
        key = (operation, inputs, tuple(map(encode, literals)))
        if (number := self._written.get(key)) is None:
            try:
                value = operations.FUNCTIONS[operation](*(self.values[one] for one in inputs), *literals)
            except Exception as error:
                raise Inexpressible(f"reading a guarded value raised {error!r}") from error
            number = self._add_guard(Step(*key), value)
        return number

    def check(self, operation: str, inputs: tuple[int, ...], *literals: Any, line: str = "") -> None:
        key = (operation, inputs, tuple(map(encode, literals)))
        if key not in self._written:
            self._add_guard(Step(*key, line), None)

    def write(self, operation: str, inputs: tuple[int, ...], *literals: Any) -> int:
        """Adds any step but a check. The first that does more than read begins the recipe, and ends the guards."""
        if not self._recipe and (operation in operations.READS or operation in operations.CONSTANTS):
            return self.read(operation, inputs, *literals)
        self._recipe.append(Step(operation, inputs, tuple(map(encode, literals))))
        return len(self._guards) + len(self._recipe) - 1

    def named(self, value: Any) -> int:
        """A step for an object that Dynamo gives no path to, such as the class of a named tuple."""
        for step in self._guards:
            if step.operation == "is" and self.values[step.inputs[0]] is value:
                return step.inputs[0]
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return self.write("attr", (self.named(type(value)),), value.name)
        if isinstance(value, types.MethodType) and getattr(value.__self__, value.__name__, None) == value:
            return self.write("attr", (self.named(value.__self__),), value.__name__)
        module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        if not name or getattr(sys.modules.get(module), name, None) is not value:
            raise Inexpressible(f"it uses a {type(value).__qualname__} object that cannot be imported")
        return self.write("attr", (self.write("module", (), module),), name)

    def pinned(self) -> list[int]:
        """A step for each object that is guarded by identity, and for each class that is guarded as a type."""
        steps: dict[int, int] = {}
        for operation, inputs, _, _ in list(self._guards):
            if operation == "is":
                steps.setdefault(id(self.values[inputs[0]]), inputs[0])
            elif operation == "type_is" and id(kind := type(self.values[inputs[0]])) not in steps:
                steps[id(kind)] = self.read("type", inputs)
        return list(steps.values())

    def values_outside_dynamo(self) -> Iterator[tuple[int, Any]]:
        """Each step with its value, but for those that only a process which has imported Dynamo can make."""
        inside: set[int] = set()
        for number, (operation, inputs, literals, _) in enumerate(self._guards):
            if inside.intersection(inputs) or (operation == "module" and is_part_of_dynamo(str(literals[0]))):
                inside.add(number)
            else:
                yield number, self.values[number]

    def has_read(self, value: Any) -> bool:
        return any(one is value for one in self.values)

    def compared_constants(self) -> Iterator[Literal]:
        """What values and keys from outside are known to equal."""
        return (one for step in self._guards if step.operation in ("equals", "keys_are", "literal") for one in step[2])

    def finish(self, result: int) -> Entry:
        """The entry, without the reads that nothing uses."""
        steps = self._guards + self._recipe
        used = {result}
        for number in reversed(range(len(steps))):
            if number in used or steps[number].operation not in _DROPPED_IF_UNUSED:
                used.update((number, *steps[number].inputs))
        numbers = {old: new for new, old in enumerate(sorted(used))}
        kept = [steps[old]._replace(inputs=tuple(numbers[one] for one in steps[old].inputs)) for old in numbers]
        guards = sum(old < len(self._guards) for old in numbers)
        return Entry(tuple(kept[:guards]), tuple(kept[guards:]), numbers[result])

    def has_traced_look_up(self, owner: Any) -> bool:
        """Whether the attributes of `owner` come through Python code, all of which was traced."""
        look_up = getattr(type(owner).__getattribute__, "__code__", None)
        return id(look_up) in self._traced_code and not hasattr(type(owner), "__getattr__")

    def _quickest(self, operation: str, inputs: tuple[int, ...], literals: Any) -> tuple[str, tuple[int, ...]]:
        """The same read in its quickest spelling. Having only one also lets guards and arguments share it."""
        if operation not in ("attr", "item", "dict_item"):
            return operation, inputs
        owner, origin = self.values[inputs[0]], self._guards[inputs[0]]
        if operation == "attr":
            if is_own_attribute(owner, literals[0]):
                return "dict_item", (self.read("vars", inputs),)
            return "traced_attr" if self.has_traced_look_up(owner) else "attr", inputs
        if type(owner) is types.MappingProxyType:
            of_class = origin.operation == "attr" and origin.literals == ("__dict__",)
            return ("class_item", origin.inputs + inputs[1:]) if of_class else ("item", inputs)
        return "dict_item" if type(owner) is dict else operation, inputs

    def _add_guard(self, step: Step, value: Any) -> int:
        assert not self._recipe
        number = self._written[step[:3]] = len(self._guards)
        self._guards.append(step)
        self.values.append(value)
        return number


def is_own_attribute(owner: Any, name: str) -> bool:
    """Whether the attribute comes straight from the `__dict__` of a module, be it torch's kind or Python's."""
    kind = type(owner)
    is_module = issubclass(kind, torch.nn.Module) and kind.__getattribute__ is object.__getattribute__
    return (
        (is_module or kind is types.ModuleType)
        and name in vars(owner)
        and not inspect.isdatadescriptor(getattr(kind, name, None))
    )
