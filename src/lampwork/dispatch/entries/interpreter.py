"""Runs a linked entry. `interpreter.c` does the same on CPython's C interface, and takes over once it is built."""

from __future__ import annotations

import functools
import importlib.machinery
import operator
import os
import sys
import sysconfig
import threading
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lampwork.runtime import calling
from lampwork.support.config import Options
from lampwork.targets.cpu.toolchain import build_library

MISS = object()
"""The result of a run whose guards did not pass."""

NO_HEADERS = "Python's C headers are not installed"

# The operations that `interpreter.c` has a short cut for, in the order of its `enum shortcut`.
_SHORTCUTS = (
    *(None, "attr", "traced_attr", "vars", "type", "item", "dict_item", "class_item"),
    *("type_is", "is", "equals", "length", "contains", "lacks", "keys_are", "has_attr", "traced_has_attr"),
    "names_hold",
)
CHECK = -1


class Instruction(NamedTuple):
    """A call. Registers 0 to 2 hold the call's arguments, values follow them, and constants count down from -1."""

    operation: str
    function: int
    operands: tuple[int, ...]
    result: int
    """A register, or `CHECK`: then a false result is a miss."""


class Interpreter:
    def __init__(
        self, guards: Sequence[Instruction], recipe: Sequence[Instruction], constants: Sequence[Any], result: int
    ) -> None:
        self.guards, self._recipe, self._result = guards, recipe, result
        self._constants = tuple(reversed(constants))
        self._values = sum(one.result != CHECK for one in (*guards, *recipe))
        self.program: object = None
        """What `interpreter.c` has made of the instructions."""

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if native := extension.module:
            # Later calls go straight to C, without this frame.
            vars(self)["run"] = run = functools.partial(native.run, self._load(native), self._constants, MISS)
            return run(target, args, kwargs)
        registers, failed = self.check(target, args, kwargs)
        if failed is not None:
            return MISS
        for _, function, operands, result in self._recipe:
            registers[result] = registers[function](*[registers[one] for one in operands])
        return registers[self._result]

    def check(self, *call: Any) -> tuple[list[Any], int | None]:
        """Runs the guards alone. Returns the registers, and the position of the guard that failed, if one did."""
        registers: list[Any] = [*call, *[None] * self._values, *self._constants]
        for position, function, fetch, result in self._prepared_guards:
            try:
                value = function(*fetch(registers))
            except Exception:
                return registers, position
            if result != CHECK:
                registers[result] = value
            elif not value:
                return registers, position
        return registers, None

    @functools.cached_property
    def _prepared_guards(self) -> list[tuple[int, Any, Any, int]]:
        return [
            (position, self._constants[function], _fetcher(operands), result)
            for position, (_, function, operands, result) in enumerate(self.guards)
        ]

    def _load(self, native: ModuleType) -> object:
        words = [3 + self._values, len(self.guards), len(self.guards) + len(self._recipe), self._result]
        for operation, function, operands, result in (*self.guards, *self._recipe):
            shortcut = _SHORTCUTS.index(operation) if operation in _SHORTCUTS else 0
            words += (shortcut, len(operands), function, result, *operands)
        self.program = native.load(array("i", words).tobytes())
        return self.program


def _fetcher(operands: tuple[int, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(operands) > 1:
        return operator.itemgetter(*operands)
    return lambda registers: [registers[one] for one in operands]


class Extension:
    """`interpreter.c` and the runtime's `calling.c`, built once for a process, in the background."""

    def __init__(self) -> None:
        self.module: ModuleType | None = None
        self.obstacle: str | None = None
        """Why it cannot be built, if that is known."""
        self._thread: threading.Thread | None = None
        self._cc: str | None = None
        self._starting = threading.Lock()

    def start(self, options: Options) -> None:
        """A build that has failed is tried again only with another compiler."""
        with self._starting:
            if self.module is None and (self._thread is None or (self.obstacle and options.cc != self._cc)):
                self.obstacle, self._cc = None, options.cc
                thread = threading.Thread(target=self.build, args=(options,), name="lampwork-interpreter", daemon=True)
                thread.start()
                self._thread = thread  # only now, since `wait` cannot join one that has not started

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def build(self, options: Options) -> None:
        folders = sorted({sysconfig.get_path("include"), sysconfig.get_path("platinclude")})
        if not any(Path(folder, "Python.h").exists() for folder in folders):
            self.obstacle = NO_HEADERS
            return
        flags = [*(f"-I{folder}" for folder in folders), f"-DLW_PYTHON_{sys.hexversion:x}{sys.abiflags}"]
        try:
            sources = [path.read_text("utf-8") for path in (Path(__file__).with_suffix(".c"), calling.SOURCE)]
            library = str(build_library(sources, flags, options, counted=False))
            calling.adopt(_load_module("lampwork_calling", library))
            self.module = _load_module("lampwork_interpreter", library)
        except Exception as error:  # whatever it is, the interpreter in Python gives the same results
            self.obstacle = str(error).partition("\n")[0] or repr(error)

    def forget_thread(self) -> None:
        self._thread, self._starting = None, threading.Lock()


def _load_module(name: str, library: str) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(name, library)
    return loader.create_module(importlib.machinery.ModuleSpec(name, loader, origin=library))


extension = Extension()
os.register_at_fork(after_in_child=extension.forget_thread)
