"""Runs a function once some other module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls the function when the module is imported, or now if it has been. A failure is logged, not raised."""
    if sys.modules.get(name) is not None:
        _attempt(name, action)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def _attempt(name: str, action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        import logging

        # Not a warning, which a filter could turn into an exception.
        logging.getLogger("lampwork").warning("Lampwork could not register with %s: %r", name, error)


class _Finder:
    """It stays on `sys.meta_path` afterwards, since another thread may be walking that list."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        # Only the later ones: an earlier one may be a hook like this, in the middle of asking us.
        finders: list[Any] = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :]:
            spec: ModuleSpec | None = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self._action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's own loader, which it puts back before the module's code runs."""

    def __init__(self, spec: ModuleSpec, action: Callable[[], object]) -> None:
        self._loader: Any = spec.loader
        self._spec, self._action = spec, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _attempt(self._spec.name, self._action)
