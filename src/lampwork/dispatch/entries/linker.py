"""Binds an entry to this process, given a call that it applies to: fingerprints become objects, and steps calls."""

from __future__ import annotations

import json
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lampwork.dispatch.entries import operations
from lampwork.dispatch.entries.entry import Entry, Step
from lampwork.dispatch.entries.fingerprints import THIS_PROCESS, Fingerprints, is_lasting
from lampwork.dispatch.entries.interpreter import CHECK, Instruction, Interpreter
from lampwork.dispatch.entries.observed import watch_again
from lampwork.frontend.dynamo.observations import Watch
from lampwork.frontend.dynamo.records import Call
from lampwork.support.pytorch.literals import Literal, decode, is_immutable
from lampwork.support.pytorch.state import SettingsCheck, TensorFacts, tensors_check


@dataclass(frozen=True)
class LinkedEntry:
    """An entry that is ready to run."""

    entry: Entry
    interpreter: Interpreter
    registers: dict[int, int]
    """For each step that has a value, the interpreter's register that holds it."""
    origins: Sequence[int]
    """The step that each instruction came from."""
    watch: Watch | None


class Mismatch(Exception):
    """The entry does not apply to the call."""

    number: int
    """The guard that failed."""
    values: dict[int, Any]
    """The values of the steps before the one that failed."""


GraphLoader: TypeAlias = Callable[[], Callable[..., Any] | None]
"""Gives what runs an entry's program. It is asked only once the guards have passed."""


def link(entry: Entry, call: Call, scope: dict[str, Any], graph: GraphLoader) -> LinkedEntry:
    """`scope` is the compiled function's globals."""
    return _Linker(entry, call, scope, graph).link()


class _Linker:
    def __init__(self, entry: Entry, call: Call, scope: dict[str, Any], graph: GraphLoader) -> None:
        self._entry, self._steps, self._scope, self._graph = entry, entry.steps, scope, graph
        self._values: dict[int, Any] = dict(enumerate(call))
        self._registers = {number: number for number in range(len(call))}
        self._free = len(call)
        self._constants: list[Any] = []
        self._constant_registers: dict[int, int] = {}
        self._tensors: dict[int, TensorFacts] = {}
        self._guards: list[Instruction] = []
        self._origins: list[int] = []
        self._fingerprint = Fingerprints()
        self._watch: Watch | None = None

    def link(self) -> LinkedEntry:
        first, middle = len(operations.ARGUMENTS), len(self._entry.guards)
        for number in range(first, middle):
            try:
                if instruction := self._usual_guard(number) or self._guard(number):
                    self._guards.append(instruction)
            except Mismatch as mismatch:
                mismatch.number, mismatch.values = number, self._values
                raise
        recipe = [one for number in range(middle, len(self._steps)) if (one := self._recipe_step(number))]
        walk = Interpreter(self._guards, recipe, self._constants, self._registers[self._entry.result])
        return LinkedEntry(self._entry, walk, self._registers, self._origins, self._watch)

    def _usual_guard(self, number: int) -> Instruction | None:
        """Two in three guards of a model look into a dict. This links them as `_guard` would, but sooner."""
        operation, inputs, literals, _ = self._steps[number]
        if operation not in ("dict_item", "length") or len(literals) != 1 or len(inputs) != 1:
            return None
        owner, literal = self._values[inputs[0]], literals[0]
        if operation == "length" and type(owner) in (dict, OrderedDict) and len(owner) == literal:
            result = CHECK
        elif operation == "dict_item" and type(owner) is dict and type(literal) is str and literal in owner:
            literal, result = sys.intern(literal), self._free
            self._values[number], self._registers[number], self._free = owner[literal], result, result + 1
        else:
            return None
        self._origins.append(number)
        operands = self._registers[inputs[0]], self._constant(literal)
        return Instruction(operation, self._constant(operations.FUNCTIONS[operation]), operands, result)

    def _guard(self, number: int) -> Instruction | None:
        """Links a guard and tries it on the call."""
        step = self._steps[number]
        inputs = [self._values[one] for one in step.inputs]
        literals = list(map(_decoded, step.literals))
        operation, function = step.operation, operations.FUNCTIONS.get(step.operation)
        try:
            match operation:
                case "literal" | "module" | "builtins" | "globals":
                    return self._define(number, literals)
                case "settings":
                    function, literals = SettingsCheck(json.loads(literals[0])).passes, []
                case "observed":
                    if isinstance(watch := watch_again(inputs, *literals), str):
                        raise Mismatch(watch)
                    self._watch, self._values[number] = watch, True
                    self._check_observations(number, watch)
                    return None
                case "process":
                    _require(literals[0] == THIS_PROCESS, step)
                    return None
                case "tensor":
                    self._tensors[step.inputs[0]] = facts = TensorFacts(*literals)
                    _require(not facts.difference(TensorFacts.of(inputs[0])), step)
                    return None  # "distinct" checks all its tensors at once
                case "distinct":
                    function = tensors_check(inputs, [self._tensors[one] for one in step.inputs])
                case "type_is" | "is":
                    pinned = type(inputs[0]) if operation == "type_is" else inputs[0]
                    _require(self._fingerprint(pinned) == literals[0], step)
                    if is_lasting(literals[0]) or not type(pinned).__weakrefoffset__:
                        literals = [pinned]
                    else:  # it may hold weights, which must not stay alive for our sake
                        operation, function, literals = "is_referent", _is_referent, [weakref.ref(pinned)]
                case "contains" | "dict_item":
                    _resolve_lazy_name(*inputs, *literals)
                case "alias":
                    operation = "is"
            assert function is not None
            value = function(*inputs, *literals)
        except Mismatch:
            raise
        except Exception as error:
            raise Mismatch(f"{step} raised {error!r}") from error

        is_check = operation not in operations.READS
        _require(not is_check or value, step)
        # The objects in use now are likely to be those of later calls, and identity is the quickest test.
        if operation == "equals" and is_immutable(inputs[0]):
            literals = inputs
        elif operation == "keys_are":
            literals = [tuple(dict.keys(inputs[0]))]
        self._values[number] = value
        return self._instruction(number, operation, function, literals, is_check)

    def _check_observations(self, number: int, watch: Watch) -> None:
        """Names and answers are checked apart, since the interpreter can skip the names while nothing changes."""
        for operation, check, operands, is_needed in (
            ("names_hold", watch.names_hold, watch.namespaces, watch.found),
            ("answers_hold", watch.answers_hold, [], watch.answers),
        ):
            if is_needed:
                self._origins.append(number)
                registers = tuple(map(self._constant, operands))
                self._guards.append(Instruction(operation, self._constant(check), registers, CHECK))

    def _recipe_step(self, number: int) -> Instruction | None:
        step = self._steps[number]
        literals = list(map(_decoded, step.literals))
        if step.operation in operations.CONSTANTS:
            return self._define(number, literals)
        function = self._graph() if step.operation == "graph" else operations.FUNCTIONS[step.operation]
        return self._instruction(number, step.operation, function, literals, is_check=False)

    def _define(self, number: int, literals: list[Any]) -> Instruction | None:
        operation = self._steps[number].operation
        self._values[number] = self._scope if operation == "globals" else operations.CONSTANTS[operation](*literals)
        self._registers[number] = self._constant(self._values[number])
        return None

    def _instruction(
        self, number: int, operation: str, function: Any, literals: list[Any], is_check: bool
    ) -> Instruction:
        operands = (*(self._registers[one] for one in self._steps[number].inputs), *map(self._constant, literals))
        if not is_check:
            self._registers[number] = self._free
            self._free += 1
        self._origins.append(number)
        return Instruction(operation, self._constant(function), operands, self._registers.get(number, CHECK))

    def _constant(self, value: Any) -> int:
        if id(value) not in self._constant_registers:
            self._constants.append(value)
            self._constant_registers[id(value)] = -len(self._constants)
        return self._constant_registers[id(value)]


def _require(condition: object, step: Step) -> None:
    if not condition:
        raise Mismatch(f"{step} does not hold")


def _decoded(literal: Literal) -> Any:
    """Python finds an attribute or a key sooner by the very string that it was stored under."""
    return sys.intern(literal) if type(literal) is str else decode(literal)


def _resolve_lazy_name(names: Any, name: Any) -> None:
    """A package may define a name at its first use, as ours does `attention`. The trace was such a use."""
    if type(names) is dict and type(name) is str and "__getattr__" in names and name not in names:
        module = sys.modules.get(str(names.get("__name__")))
        if getattr(module, "__dict__", None) is names:
            getattr(module, name, None)


def _is_referent(value: Any, reference: Callable[[], Any]) -> bool:
    return value is not None and reference() is value
