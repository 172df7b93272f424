"""Replaces a part of torch for the length of a block. Every patch goes through here.

A patch whose target torch has renamed or removed raises, so that no fix is dropped without a failing test.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from lampwork.support.errors import LampworkError


@contextlib.contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """Replaces attributes that a module or class itself defines."""
    if missing := replacements.keys() - vars(owner).keys():
        raise _gone(f"{owner.__name__}.{min(missing)}")
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, replacement)
        yield


@contextlib.contextmanager
def overridden(kind: type, name: str, replacement: Any) -> Iterator[None]:
    """As `patched`, for a method that the class defines in some versions and inherits in others."""
    with contextlib.ExitStack() as stack:
        if name not in vars(kind) and hasattr(kind, name):
            setattr(kind, name, getattr(kind, name))
            stack.callback(delattr, kind, name)
        stack.enter_context(patched(kind, **{name: replacement}))
        yield


@contextlib.contextmanager
def patched_entry(table: MutableMapping[Any, Any], key: Any, replacement: Any) -> Iterator[None]:
    """Replaces an entry in one of torch's tables. A replacement of None takes the entry out."""
    if key not in table:
        raise _gone(f"the entry for {key}")
    original = table.pop(key)
    try:
        if replacement is not None:
            table[key] = replacement
        yield
    finally:
        table[key] = original


def _gone(target: str) -> LampworkError:
    return LampworkError(f"Lampwork patches {target}, which torch {torch.__version__} does not have")
