"""A library that the user may not have, and whose faults must not become ours."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from types import ModuleType


class OptionalLibrary:
    """A library that is imported once, when something first asks about it."""

    def __init__(self, title: str, names: tuple[str, ...], fault: Callable[[ModuleType], str | None]) -> None:
        """`names` are where it may be, best first. `fault` ends a sentence that begins with the title."""
        self._title, self._names, self._fault = title, names, fault
        self._outcome: ModuleType | str | None = None

    def obstacle(self) -> str | None:
        outcome = self._load()
        return outcome if isinstance(outcome, str) else None

    @property
    def module(self) -> ModuleType:
        outcome = self._load()
        if isinstance(outcome, str):  # a graph that was traced on another machine
            raise ImportError(outcome)
        return outcome

    def forget(self) -> None:
        self._outcome = None

    def _load(self) -> ModuleType | str:
        if self._outcome is None:
            self._outcome = self._import()
        return self._outcome

    def _import(self) -> ModuleType | str:
        for name in self._names:
            try:
                module = importlib.import_module(name)
                fault = self._fault(module)
            except (Exception, SystemExit) as error:
                if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                    continue
                return f"{self._title} is broken: {type(error).__name__}: {error}"
            return module if fault is None else f"{self._title} {fault}"
        return f"{self._title} is not installed"


def is_older(version: str, other: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    return numbers(version) < numbers(other)


def version_fault(module: ModuleType, oldest: str) -> str | None:
    found = getattr(module, "__version__", None)
    if found is None:
        return f"has no version, and {oldest} or later is needed"
    return f"{found} is too old; {oldest} or later is needed" if is_older(found, oldest) else None
