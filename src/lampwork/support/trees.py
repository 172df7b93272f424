"""The leaves of nested tuples, lists and dicts, such as an operator's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuilds the tuples, lists and dicts of an operator's arguments or results around new leaves."""
    if isinstance(tree, tuple):
        return tuple([map_leaves(function, item) for item in tree])
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if isinstance(tree, dict):
        return {name: map_leaves(function, item) for name, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found
