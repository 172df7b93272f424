"""What a trace that met a graph break has learnt: the calls that led to it.

Dynamo then compiles each frame on that path by itself, and would trace all the way down to the break again for each.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dynamo.exc import Unsupported

from lampwork.frontend.dynamo.fixes.hooks import Translator, intercepting, object_of


class BreakPath:
    def __init__(self, failure: Unsupported) -> None:
        self._message, self._stack, self._skips_frame = failure.msg, failure.real_stack, failure.skip_frame
        frames = (frame for frame, _ in traceback.walk_tb(failure.__traceback__))
        calls = [frame.f_locals for frame in frames if frame.f_code is _CALL_FUNCTION]
        self._calls = {_identify(one["self"], one["fn"], one["args"]) for one in calls[:-1]}

    def known(self) -> contextlib.AbstractContextManager[None]:
        """Has a frame break at once where it makes one of those calls."""

        def call(original: Callable[..., None], tx: Any, callee: Any, args: Any, keywords: Any) -> Any:
            is_on_path = tx is tx.output.root_tx and any(tx.f_code is code for code, *_ in self._calls)
            if not (is_on_path and _identify(tx, callee, args) in self._calls):
                return NotImplemented
            failure = Unsupported(self._message)
            failure.real_stack, failure.skip_frame = self._stack, self._skips_frame
            raise failure

        return intercepting("call_function", call)


_CALL_FUNCTION = Translator.call_function.__code__


def _identify(tx: Any, callee: Any, args: Any) -> tuple[Hashable, ...]:
    """One decorator's code may serve every layer, so the function and the module tell its calls apart."""
    receivers = (vars(callee.unwrap()).get("obj"), *args[:1])
    modules = (object_of(one) if one.is_realized() else one.peek_value() for one in receivers if one is not None)
    module = next((one for one in modules if issubclass(type(one), torch.nn.Module)), None)
    return tx.f_code, tx.current_instruction.offset, id(object_of(callee)), id(module)
