"""Names by which another process can find a module, class or function."""

from __future__ import annotations

import contextlib
import pkgutil
import types
from typing import Any

from lampwork.support.pytorch import literals
from lampwork.support.pytorch.literals import Inexpressible


def describe(value: Any) -> list[Any]:
    """JSON for a literal, or for an object that can be imported."""
    if literals.is_literal(value):
        return ["literal", literals.encode(value)]
    if type(value) is dict:  # it may be a function's globals
        name = f"{value.get('__name__')}:__dict__"
    elif isinstance(value, types.ModuleType):
        name = f"{value.__name__}:"
    else:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(name) is value:
            return ["import", name]
    raise Inexpressible(f"it uses a {type(value).__qualname__} object that cannot be imported")


def find(described: list[Any]) -> Any:
    kind, part = described
    return pkgutil.resolve_name(part) if kind == "import" else literals.decode(literals.from_json(part))
