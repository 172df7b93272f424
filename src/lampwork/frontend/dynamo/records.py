"""The terms in which a trace is reported, so that nothing above this package knows Dynamo's own."""

from __future__ import annotations

import functools
import os
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from lampwork.support.version import PACKAGE

_NOT_THE_USERS = (f"{torch.__path__[0]}{os.sep}", f"{PACKAGE}{os.sep}")
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen ")

WRAPPED_FUNCTIONS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__",),
    functools.cached_property: ("func",),
}
"""The attributes in which each kind of member keeps its functions."""


class Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run_eagerly(self) -> Any:
        return self.target(*self.args, **self.kwargs)


@dataclass(frozen=True, eq=False)
class Path:
    """How to reach a value: an operation of an entry, applied to other values and to literals."""

    operation: str
    inputs: tuple[Path, ...] = ()
    literals: tuple[Any, ...] = ()

    def then(self, operation: str, *literals: Any) -> Path:
        return Path(operation, (self,), literals)


class Assumption(NamedTuple):
    """Something about the value at `path` that has to stay as it was while tracing."""

    aspect: str
    """The name of a method of `Aspects`, in `dispatch/entries/guards.py`."""
    path: Path
    details: tuple[Any, ...] = ()
    line: str = ""


@dataclass(frozen=True)
class Cause:
    """Why something happened, and at which `file:line` of the user's code, where that is known."""

    reason: str
    line: str = ""
    remedy: str = ""
    """What to change. `explain` fills it in."""

    def __str__(self) -> str:
        return f"{self.line}: {self.reason}" if self.line else self.reason


class Guards(Protocol):
    """Those of one trace of a frame. Each method takes the frame's variables."""

    def accepts(self, variables: dict[str, Any]) -> bool: ...
    def failure(self, variables: dict[str, Any]) -> Cause | None: ...


class StoredFrame(NamedTuple):
    guards: Guards
    bytecode: dict[str, Any] | None
    """None if the frame runs in Python."""
    graph: Callable[..., Any] | None
    breaks: list[Cause]


class Undo(NamedTuple):
    """What it takes to make a call again after its graph has failed."""

    is_possible: bool
    overwritten: tuple[int, ...] = ()
    draws: bool = False
    written: tuple[int, ...] = ()
    only_after_checks: bool = False


class Untraceable(Exception):
    """A call cannot be captured as one graph."""

    def __init__(self, cause: Cause, *, raised: bool, path: Any = None) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.path = path
        """The `BreakPath`, if a whole call met a graph break."""
        self.raised = raised
        """Whether the trace ended in an exception, which eager may raise too."""


def inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """That of the functions and comprehensions inside it, at any depth."""
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield constant
            yield from inner_code(constant)


def is_fixed(code: types.CodeType) -> bool:
    """Whether code can change only with the version of Python, torch or Lampwork."""
    file = code.co_filename
    return file.startswith(_NOT_THE_USERS) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)


def is_users_file(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def is_part_of_dynamo(module: str) -> bool:
    return f"{module}.".startswith("torch._dynamo.")


def user_line(stack: Iterable[traceback.FrameSummary] | None) -> str:
    """The innermost line of a stack that is not torch's or ours."""
    for frame in reversed(list(stack or ())):
        if is_users_file(frame.filename):
            return f"{frame.filename}:{frame.lineno}"
    return ""
