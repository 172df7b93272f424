"""Walks a linked entry. `walk.c` is the same walk on CPython's C interface, and takes over once it is built."""

from __future__ import annotations

import importlib.machinery
import os
import sys
import sysconfig
import threading
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lampwork.codegen.toolchain import build_library

if TYPE_CHECKING:
    from lampwork.config import Options

MISS = object()
"""The result of a walk whose guards did not pass."""

NO_HEADERS = "Python's C headers are not installed"

# The operations that `walk.c` has a short cut for, in the order of its `enum shortcut`.
_SHORTCUTS = (None, "attr", "vars", "dict_item", "type_is", "is", "equals", "length", "contains", "lacks", "keys_are")


class Instruction(NamedTuple):
    """A call. Registers 0 to 2 hold the call's arguments, each value is appended, and constants count down from -1."""

    operation: str
    function: int
    operands: tuple[int, ...]
    is_check: bool
    """A check appends nothing, and a false result is a miss."""


class Walk:
    def __init__(
        self, guards: Sequence[Instruction], recipe: Sequence[Instruction], constants: Sequence[Any], result: int
    ) -> None:
        self.guards, self._recipe, self._result = guards, recipe, result
        self._constants = tuple(reversed(constants))
        values = 3 + sum(not one.is_check for one in (*guards, *recipe))
        words = [values, len(guards), len(recipe), result]
        for operation, function, operands, is_check in (*guards, *recipe):
            shortcut = _SHORTCUTS.index(operation) if operation in _SHORTCUTS else 0
            words += (shortcut | is_check << 7 | len(operands) << 8, function, *operands)
        self._code = array("i", words).tobytes()
        self._blank: tuple[Any, ...] = (*[None] * (values - 3), *self._constants)

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if native := helper.walk:
            return native(self._code, self._constants, MISS, target, args, kwargs)
        registers, free, failed = self.check(target, args, kwargs)
        if failed is not None:
            return MISS
        for register, (_, function, operands, _) in enumerate(self._recipe, free):
            registers[register] = registers[function](*[registers[one] for one in operands])
        return registers[self._result]

    def check(self, *call: Any) -> tuple[list[Any], int, int | None]:
        """Walks the guards alone. Returns the registers, the first free one, and the guard that failed, if any."""
        registers, free = [*call, *self._blank], 3
        for position, (_, function, operands, is_check) in enumerate(self.guards):
            try:
                value = registers[function](*[registers[one] for one in operands])
            except Exception:
                return registers, free, position
            if not is_check:
                registers[free] = value
                free += 1
            elif not value:
                return registers, free, position
        return registers, free, None


class Helper:
    """`walk.c`, built once for a process, in the background."""

    def __init__(self) -> None:
        self.walk: Callable[..., Any] | None = None
        self.obstacle: str | None = None
        """Why it cannot be built, if that is known."""
        self._thread: threading.Thread | None = None

    def start(self, options: Options) -> None:
        if self._thread is None and self.walk is None:
            self._thread = threading.Thread(target=self.build, args=(options,), name="lampwork-walk", daemon=True)
            self._thread.start()

    def build(self, options: Options) -> None:
        folders = sorted({sysconfig.get_path("include"), sysconfig.get_path("platinclude")})
        if not any(Path(folder, "Python.h").exists() for folder in folders):
            self.obstacle = NO_HEADERS
            return
        flags = [*(f"-I{folder}" for folder in folders), f"-DLW_PYTHON_{sys.hexversion:x}{sys.abiflags}"]
        try:
            source = Path(__file__).with_suffix(".c").read_text("utf-8")
            library = str(build_library([source], flags, options, counted=False))
            loader = importlib.machinery.ExtensionFileLoader("lampwork_walk", library)
            self.walk = loader.create_module(importlib.machinery.ModuleSpec(loader.name, loader, origin=library)).walk
        except Exception as error:  # whatever it is, the walk in Python gives the same results
            self.obstacle = str(error).partition("\n")[0] or repr(error)

    def forget_thread(self) -> None:
        self._thread = None


helper = Helper()
os.register_at_fork(after_in_child=helper.forget_thread)
