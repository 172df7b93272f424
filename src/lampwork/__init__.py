"""Lampwork compiles PyTorch models: `lw.compile(model)` gives eager's answers, sooner.

Importing this package does not import torch; the names that need it are loaded when they are first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lampwork.attn.adapters.registration import diffusers_processor, register_attention
from lampwork.attn.adapters.registration import register_on_import as _register_on_import
from lampwork.config import options
from lampwork.errors import LampworkError, PerformanceWarning, RecompileError, ToolchainError, UnsupportedError
from lampwork.stats import counters

if TYPE_CHECKING:
    from lampwork.attn.api import attention, merge_attention, neighborhood_attention
    from lampwork.attn.choice import attention_backends
    from lampwork.attn.varlen import Varlen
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
    "Varlen",
    "attention",
    "attention_backends",
    "compile",
    "counters",
    "diffusers_processor",
    "explain",
    "merge_attention",
    "neighborhood_attention",
    "no_recompile",
    "options",
    "register_attention",
    "reset",
]

_LAZY = {
    "compile": "lampwork.driver.api",
    "reset": "lampwork.driver.dispatcher",
    "no_recompile": "lampwork.driver.recompiles",
    "explain": "lampwork.report.summary",
    "Report": "lampwork.report.summary",
    "attention": "lampwork.attn.api",
    "merge_attention": "lampwork.attn.api",
    "neighborhood_attention": "lampwork.attn.api",
    "attention_backends": "lampwork.attn.choice",
    "Varlen": "lampwork.attn.varlen",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lampwork' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_register_on_import()
