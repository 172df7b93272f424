"""Torch's registry of the classes that it can take apart and rebuild."""

from __future__ import annotations

import collections
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils import _pytree

_PLAIN = {tuple: "tuple", list: "list", dict: "dict"}
_NAMED_TUPLE = "a named tuple"
"""The context of one, which is found by its name rather than in the registry."""

map_leaves: Callable[..., Any] = _pytree.tree_map
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves


def describe(spec: Any, leaves: Iterator[Any]) -> Any:
    """One of torch's `TreeSpec`s as a tree of `packaging/trees.py`, around these leaves."""
    if spec.is_leaf():
        return next(leaves)
    children, context = [describe(child, leaves) for child in spec.children()], spec.context
    if spec.type in _PLAIN:
        return {"kind": _PLAIN[spec.type], "keys": _keys(context, len(children)), "children": children}
    if spec.type is collections.namedtuple:
        name, keys, stored = _qualified(context), context._fields, _NAMED_TUPLE
    else:
        rule, keys = _pytree.SUPPORTED_SERIALIZED_TYPES[spec.type], _keys(context, len(children))
        name, stored = (
            _registered_name(spec.type),
            rule.to_dumpable_context(context) if rule.to_dumpable_context else context,
        )
    return {"kind": "class", "name": name, "context": _as_json(stored), "keys": list(keys), "children": children}


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _registered_name(kind: type) -> str:
    name = _pytree.SUPPORTED_SERIALIZED_TYPES[kind].serialized_type_name
    return _qualified(kind) if name == _pytree.NO_SERIALIZED_TYPE_NAME_FOUND else name


def _keys(context: Any, count: int) -> list[Any]:
    """A mapping's context is its keys. A dataclass's and a defaultdict's have them inside."""
    for keys in (context, *(context if isinstance(context, list | tuple) else ())):
        if (
            isinstance(keys, list | tuple)
            and len(keys) == count
            and all(isinstance(k, str | int | float | None) for k in keys)
        ):
            return list(keys)
    return list(range(count))


def _as_json(context: Any) -> str | None:
    try:
        return json.dumps(context)
    except (TypeError, ValueError):
        return None


def children_of(value: Any, name: str) -> Sequence[Any] | None:
    if type(value) not in _pytree.SUPPORTED_NODES or _registered_name(type(value)) != name:
        return None
    return list(_pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0])


def instance_of(name: str, context: str | None, children: list[Any]) -> Any:
    """None unless the class has been imported. Nothing is imported on a package's word."""
    if context is None:
        return None
    if (stored := json.loads(context)) == _NAMED_TUPLE:
        module, _, short = name.rpartition(".")
        kind: Any = vars(sys.modules[module]).get(short) if module in sys.modules else None
        return kind(*children) if _pytree.is_namedtuple_class(kind) and len(kind._fields) == len(children) else None
    kind = _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    kind = kind or next((one for one in _pytree.SUPPORTED_SERIALIZED_TYPES if _qualified(one) == name), None)
    if kind is None or kind is collections.defaultdict:
        return None
    restore = _pytree.SUPPORTED_SERIALIZED_TYPES[kind].from_dumpable_context
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, restore(stored) if restore else stored)
