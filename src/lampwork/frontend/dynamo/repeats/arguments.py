"""Dynamo's variables where they enter and leave a block."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew

from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.dynamo.repeats.tensors import describe_tensors, expression, is_plain
from lampwork.support.pytorch.differences import dict_key_class
from lampwork.support.pytorch.literals import encode, is_immutable, is_literal

_SEQUENCES = (variables.TupleVariable, variables.ListVariable, variables.lists.SizeVariable)


def example(variable: Any) -> Any:
    return example_of(variable.proxy.node)


def parts(variable: Any) -> dict[Any, Any] | None:
    """The items of a tuple, list or dict that the trace has made, by position or key. None for anything else."""
    if not variable.is_realized() or variable.source:
        return None
    if type(variable) in _SEQUENCES:
        return dict(enumerate(variable.items))
    if type(variable) is not variables.ConstDictVariable or variable.python_type() is not dict:
        return None
    has_plain_keys = all(is_constant(key.vt.unwrap()) for key in variable.items)
    return {key.vt.value: item for key, item in variable.items.items()} if has_plain_keys else None


def with_parts(variable: Any, items: dict[Any, Any]) -> VariableTracker:
    if type(variable) in _SEQUENCES:
        contents: Any = list(items.values())
    else:
        contents = {ConstantVariable.create(key): item for key, item in items.items()}
    return type(variable)(contents, mutation_type=variable.mutation_type and ValueMutationNew())  # type: ignore[no-any-return]


def is_tensor(variable: Any) -> bool:
    return type(variable) is TensorVariable and is_plain(example(variable))


def is_constant(variable: Any) -> bool:
    return type(variable) is ConstantVariable and is_literal(variable.value) and is_immutable(variable.value)


class Arguments:
    """Some variables, taken apart. Python can tell two sets of them apart only if their keys differ.

    It reads nothing that the trace has not, and so adds no guard.
    """

    def __init__(self, given: Iterable[Any], assigned: Any) -> None:
        """`assigned` tells whether the trace has given a variable attributes."""
        self.variables: list[Any] = []
        """All of them and their parts, in order."""
        self.opaque: list[Any] = []
        """Those that are the same only as themselves."""
        self._assigned = assigned
        self._containers: dict[int, int] = {}
        self._tensors: list[Any] = []
        self.key: Hashable = tuple(map(self._describe, given)), describe_tensors(self._tensors)

    def _describe(self, variable: Any) -> Any:
        self.variables.append(variable := variable.unwrap())
        if is_tensor(variable) and not self._assigned(variable):
            self._tensors.append(example(variable))
            return variable.class_type
        if is_constant(variable):
            return ConstantVariable, encode(variable.value)
        if type(variable) is SymNodeVariable:
            return type(variable.sym_num), expression(variable.sym_num)
        if (items := parts(variable)) is not None:
            if id(variable) in self._containers:
                return self._containers[id(variable)]
            self._containers[id(variable)] = len(self._containers)
            return type(variable), tuple((encode(key), self._describe(item)) for key, item in items.items())
        self.opaque.append(variable)
        return variable.source or id(variable)


def within(roots: Iterable[Any]) -> Iterator[Any]:
    """Every variable that these hold, and that the trace has looked at. Attributes that it assigned are held apart."""
    waiting, seen, key_class = list(roots), set(), dict_key_class()
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        if issubclass(type(one), VariableTracker):
            if one.is_realized() and one.unwrap() is not one:
                waiting.append(one.unwrap())
            elif one.is_realized():
                yield one
                waiting += (part for name, part in vars(one).items() if name not in one._nonvar_fields)
        elif type(one) is key_class:
            waiting.append(one.vt)
        elif issubclass(type(one), dict):
            waiting += (*dict.keys(one), *dict.values(one))
        elif issubclass(type(one), list | tuple | set):
            waiting += one
