"""Gives a trace that `torch.compile` started the same mends as our own.

A backend first hears of a trace when it has ended. So it puts the mends in force and has Dynamo trace the frame again,
and they last until Dynamo has built that frame's guards.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch._dynamo import callback_handler, exc
from torch._dynamo.symbolic_convert import InstructionTranslator

from lampwork.compat import dynamo_setup

_mends: contextlib.ExitStack | None = None
"""Those in force. Dynamo's lock guards it."""


def is_tracing() -> bool:
    """A backend may also be called by hand, or by a compiler that cuts Dynamo's graph up first."""
    with contextlib.suppress(AttributeError):
        return InstructionTranslator.current_tx() is not None
    return False


def require_mends() -> None:
    global _mends
    if _mends is None:
        _mends = contextlib.ExitStack()
        _mends.enter_context(dynamo_setup.mends(is_restartable=False))
        callback_handler.register_end_callback(_lift_mends)
        InstructionTranslator.current_tx().speculation_log.clear()  # where the first trace broke, the next may not
        raise exc.TensorifyScalarRestartAnalysis  # the one restart that Dynamo lets a backend ask for


def _lift_mends(_: Any) -> None:
    global _mends
    callback_handler.end_callbacks = [one for one in callback_handler.end_callbacks if one is not _lift_mends]
    mends, _mends = _mends, None
    if mends is not None:
        mends.close()
