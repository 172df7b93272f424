"""Nested arguments and results, as the manifest describes them. A node is one of:

    {"tensor": n}   {"number": n}   {"constant": value}
    {"kind": "tuple" | "list" | "dict" | "class", "keys": [...], "children": [...]}

A class also has the `name` that it is registered under, and the `context` that torch rebuilds it with.
"""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Tree: TypeAlias = dict[str, Any]

_ABSENT = object()


def child_name(name: str, tree: Tree, key: Any) -> str:
    return f"{name}.{key}" if tree["kind"] == "class" and isinstance(key, str) else f"{name}[{key!r}]"


def flatten_call(manifest: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The inputs of a call, whose arguments are bound as the original's `forward` would bind them."""
    positional, trees, defaults = manifest["positional"], manifest["arguments"], manifest["defaults"]
    if len(args) > len(positional):
        raise ValueError(f"the model takes {len(positional)} arguments ({', '.join(positional)}), not {len(args)}")
    given = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise ValueError(f"input {name} is given twice")
        given[name] = value

    inputs: list[Any] = []
    for name, tree in trees.items():
        if (value := given.pop(name, defaults.get(name, _ABSENT))) is _ABSENT:
            raise ValueError(f"input {name} is missing")
        _flatten(name, tree, value, inputs)
    for name, value in given.items():
        if name not in defaults:
            raise ValueError(f"the model was exported without an input {name}; it has {', '.join(trees)}")
        _flatten(name, {"constant": defaults[name]}, value, inputs)
    return inputs


def _flatten(name: str, tree: Tree, value: Any, inputs: list[Any]) -> None:
    if "constant" in tree:
        fixed = tree["constant"]
        is_plain = isinstance(value, int | float | str | None)
        if not (is_plain and (value == fixed or (value != value and fixed != fixed))):
            shown = reprlib.repr(value) if is_plain else f"a {type(value).__name__}"
            raise ValueError(f"input {name} was fixed at {fixed!r} when the model was exported, and cannot be {shown}")
    elif "kind" in tree:
        for key, child, item in zip(tree["keys"], tree["children"], _items(name, tree, value), strict=True):
            _flatten(child_name(name, tree, key), child, item, inputs)
    else:
        inputs.append(value)


def _items(name: str, tree: Tree, value: Any) -> Sequence[Any]:
    kind, keys = tree["kind"], tree["keys"]
    if kind in ("tuple", "list") or (kind == "class" and isinstance(value, tuple)):
        if isinstance(value, tuple | list) and len(value) == len(keys):
            return value
        found = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        raise ValueError(f"input {name} must be a {kind} of {len(keys)} items, not a {type(value).__name__}{found}")
    if isinstance(value, Mapping):
        if value.keys() == set(keys):
            return [value[key] for key in keys]
        raise ValueError(f"input {name} must have the keys {keys}, not {list(value)}")
    if kind == "class" and sys.modules.get("torch"):
        from lampwork.support.pytorch import pytrees

        if (items := pytrees.children_of(value, tree["name"])) is not None and len(items) == len(keys):
            return items
    raise ValueError(f"input {name} must be a {tree.get('name', 'dict')} with {keys}, not a {type(value).__name__}")


def rebuild(tree: Tree, outputs: Sequence[Any]) -> Any:
    if "tensor" in tree:
        return outputs[tree["tensor"]]
    if "number" in tree:
        return outputs[tree["number"]].item()
    if "constant" in tree:
        return tree["constant"]
    children = [rebuild(child, outputs) for child in tree["children"]]
    if tree["kind"] in ("tuple", "list"):
        return tuple(children) if tree["kind"] == "tuple" else children
    if tree["kind"] == "class" and sys.modules.get("torch"):
        from lampwork.support.pytorch import pytrees

        if (instance := pytrees.instance_of(tree["name"], tree["context"], children)) is not None:
            return instance
    return dict(zip(tree["keys"], children, strict=True))
