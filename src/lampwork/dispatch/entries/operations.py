"""What each step of an entry does. A function takes the step's inputs, then its literals."""

from __future__ import annotations

import builtins
import collections
import contextvars
import dataclasses
import importlib
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from lampwork.support.pytorch import autograd, process_groups
from lampwork.support.pytorch.literals import encode, is_literal
from lampwork.support.pytorch.state import number_as_tensor

Operations = dict[str, Callable[..., Any]]


def _vars(owner: Any) -> Any:
    return object.__getattribute__(owner, "__dict__")


def _equals(value: Any, expected: Any) -> bool:
    return value is expected or (is_literal(value) and encode(value) == encode(expected))


def _contains(container: Any, key: Any) -> bool:
    # A subclass's own `__contains__` is traced like any other code. This is the test underneath it.
    return dict.__contains__(container, key) if isinstance(container, dict) else key in container


def _has_attr(value: Any, name: str, expected: bool) -> bool:
    return hasattr(value, name) is expected


def _call(function: Callable[..., Any], *operands: Any) -> Any:
    *values, names = operands
    positional = len(values) - len(names)
    return function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))


ARGUMENTS = ("target", "args", "kwargs")
"""The first three steps of every entry: what was called, and with what."""

CONSTANTS: Operations = {
    "literal": lambda value: value,
    "module": importlib.import_module,
    "builtins": lambda: vars(builtins),
}
"""Known once the entry is linked. So is "globals", the namespace of the compiled function."""

ARITHMETIC: Operations = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
    "not": operator.not_,
    "negative": operator.neg,
    **{name: getattr(builtins, name) for name in ("max", "min", "abs", "round", "float")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "isnan")},
}

READS: Operations = {
    "attr": getattr,
    "traced_attr": getattr,  # through a `__getattribute__` that was traced, so that what it reads is guarded
    "plain_attr": object.__getattribute__,
    "vars": _vars,
    "type": type,
    "id": id,
    "item": operator.getitem,
    "dict_item": dict.__getitem__,
    "class_item": lambda kind, name: vars(kind)[name],
    "list_item": list.__getitem__,
    "key_at": lambda mapping, position: next(itertools.islice(dict.keys(mapping), position, None)),
    "keys": lambda mapping: tuple(mapping.keys()),
    "fields": dataclasses.fields,
    "referent": lambda reference: reference(),
    "in_context": contextvars.ContextVar.get,
    "size": torch.Tensor.size,
    "stride": torch.Tensor.stride,
    "storage_offset": torch.Tensor.storage_offset,
    "as_tensor": number_as_tensor,
    **ARITHMETIC,
}

CHECKS: Operations = {
    "type_is": lambda value, kind: type(value) is kind,
    "is": operator.is_,
    "alias": operator.is_,
    "apart": lambda *values: len(set(map(id, values))) == len(values),
    "equals": _equals,
    "no_hooks": autograd.has_no_hooks,
    "not_none": lambda value: value is not None,
    "length": lambda value, length: (dict.__len__(value) if isinstance(value, dict) else len(value)) == length,
    "keys_are": lambda mapping, keys: _equals(tuple(dict.keys(mapping)), keys),
    "contains": _contains,
    "lacks": lambda container, key: not _contains(container, key),
    "has_attr": _has_attr,
    "traced_has_attr": _has_attr,
    "holds": bool,
    "ranks": process_groups.still_hold,
}
"""The linker sees to five more: "settings", "tensor", "distinct" for several tensors, "observed" and "process"."""

BUILDS: Operations = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: set(items),
    "slice": slice,
    "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "OrderedDict": lambda *items: collections.OrderedDict(zip(items[::2], items[1::2], strict=True)),
    "new": object.__new__,
}

EFFECTS: Operations = {
    "call": _call,
    "set_attr": setattr,
    "del_attr": delattr,
    "set_item": operator.setitem,
    "set_in_vars": lambda owner, name, value: operator.setitem(_vars(owner), name, value),
    "del_in_vars": lambda owner, name: operator.delitem(_vars(owner), name),
}
"""The operations that have side effects. The operation "graph", which runs the program, is not listed."""

FUNCTIONS: Operations = CONSTANTS | READS | CHECKS | BUILDS | EFFECTS
