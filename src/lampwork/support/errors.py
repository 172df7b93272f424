"""The exceptions that Lampwork raises, and its warnings."""

import importlib
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

from lampwork.support.version import PACKAGE

UNEQUAL_KEYS_AND_VALUES = "attention needs as many values as keys"
"""A program's message where eager has no check, and reads out of bounds."""


class LampworkError(Exception):
    """The base of every error that is Lampwork's own."""


class UnsupportedError(LampworkError):
    """The code cannot be compiled in the way that was asked for."""


class RecompileError(LampworkError):
    """A call needs a new graph, and none is allowed."""


class ToolchainError(LampworkError):
    """There is no C compiler, or it failed."""


class PackageError(LampworkError):
    """A model cannot be packaged, or a package cannot be loaded."""


class FakeKernelError(LampworkError):
    """A custom operator returned something other than its fake kernel said."""


class OffloadError(LampworkError):
    """A weight file is missing, has changed, or does not fit the model."""


class GenerationError(LampworkError):
    """One reply cannot go on, as when its logits are NaN."""


class BusyError(LampworkError):
    """A generator's cache and its queue are both full."""


class PerformanceWarning(UserWarning):
    """The answer is right, but slower than it could be."""


def warn_of_performance(message: str) -> None:
    """The warning names the line that called into Lampwork."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((level for level, file in enumerate(files, 1) if PACKAGE not in Path(file).parents), 1)
    warnings.warn(message, PerformanceWarning, stacklevel=level)


def require_package(name: str, extra: str) -> Any:
    """Imports a package that one of Lampwork's extras brings."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise LampworkError(f"this needs {error.name}, which is not installed; the extra `{extra}` has it") from None
