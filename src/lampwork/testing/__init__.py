"""Tests for a library of models. pytest loads this package in every run, so it imports torch only when it is used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lampwork.testing.kit import CompileTests
    from lampwork.tools.diagnosis.comparison import assert_close

__all__ = ["CompileTests", "assert_close"]

_LAZY = {"CompileTests": "lampwork.testing.kit", "assert_close": "lampwork.tools.diagnosis.comparison"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
