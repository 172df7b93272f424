"""Lampwork compiles PyTorch models: `lw.compile(model)` gives eager's answers, sooner.

Importing this package does not import torch; the names that need it are loaded when they are first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lampwork.config import options
from lampwork.errors import LampworkError, PerformanceWarning, RecompileError, ToolchainError, UnsupportedError
from lampwork.stats import counters

if TYPE_CHECKING:
    from lampwork.driver.api import compile
    from lampwork.driver.dispatcher import reset
    from lampwork.driver.recompiles import no_recompile
    from lampwork.report.summary import Report, explain

__version__ = "0.1.0"

__all__ = [
    "LampworkError",
    "PerformanceWarning",
    "RecompileError",
    "Report",
    "ToolchainError",
    "UnsupportedError",
    "compile",
    "counters",
    "explain",
    "no_recompile",
    "options",
    "reset",
]

_LAZY = {
    "compile": "lampwork.driver.api",
    "reset": "lampwork.driver.dispatcher",
    "no_recompile": "lampwork.driver.recompiles",
    "explain": "lampwork.report.summary",
    "Report": "lampwork.report.summary",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lampwork' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
