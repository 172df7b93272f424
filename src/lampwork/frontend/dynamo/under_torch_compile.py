"""Gives a trace that `torch.compile` started the same fixes as our own.

A backend first hears of a trace when it has ended. So it puts the fixes in force and has Dynamo trace the frame again,
and they last until Dynamo has built that frame's guards.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch._dynamo import callback_handler, exc
from torch._dynamo.symbolic_convert import InstructionTranslator

from lampwork.frontend.dynamo import setup

_fixes: contextlib.ExitStack | None = None
"""The fixes that are in force, if any. Dynamo's lock guards this."""


def is_tracing() -> bool:
    """A backend may also be called by hand, or by a compiler that cuts Dynamo's graph up first."""
    with contextlib.suppress(AttributeError):
        return InstructionTranslator.current_tx() is not None
    return False


def require_fixes() -> None:
    global _fixes
    if _fixes is None:
        _fixes = contextlib.ExitStack()
        _fixes.enter_context(setup.fixes(is_restartable=False))
        callback_handler.register_end_callback(_lift_fixes)
        InstructionTranslator.current_tx().speculation_log.clear()  # where the first trace broke, the next may not
        raise exc.TensorifyScalarRestartAnalysis  # the one restart that Dynamo lets a backend ask for


def _lift_fixes(_: Any) -> None:
    global _fixes
    callback_handler.end_callbacks = [one for one in callback_handler.end_callbacks if one is not _lift_fixes]
    fixes, _fixes = _fixes, None
    if fixes is not None:
        fixes.close()
