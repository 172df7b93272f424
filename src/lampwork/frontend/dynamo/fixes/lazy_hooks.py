"""Transformers adds hooks to a model when it is first asked for hidden states. That cannot be traced."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

from torch._dynamo import exc

from lampwork.frontend.dynamo.fixes.hooks import object_of

_MODULE, _FUNCTION = "transformers.utils.output_capturing", "maybe_install_capturing_hooks"


def install_hooks_first(tx: Any, code: types.CodeType, args: Sequence[Any]) -> None:
    """If that is about to be traced, runs it instead, and starts the trace again on the model that it leaves."""
    install = getattr(sys.modules.get(_MODULE), _FUNCTION, None)
    if install is None or code is not install.__code__ or not args or not args[0].source:
        return
    before = set(vars(model := object_of(args[0])))
    install(model)
    if set(vars(model)) != before:
        tx.speculation_log.clear()
        raise exc.RestartAnalysis(restart_reason="hooks were added")
