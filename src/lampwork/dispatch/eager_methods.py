"""Notices when a compiled module's other methods, such as `decode`, call its submodules. Those calls run eagerly."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from lampwork.dispatch.recompiles import CompileLog
from lampwork.frontend.dynamo.records import Cause
from lampwork.support.pytorch.state import CALLS_A_MODULE

_MOST_EVENTS = 200_000
"""Python runs at half its speed while it is watched."""


class _Watch:
    """A profile function, for as long as one call of a method lasts."""

    def __init__(self, method: FrameType, model: nn.Module, log: CompileLog) -> None:
        self.method, self.model, self.log, self.events = method, model, log, 0
        self.names = {id(vars(one)): name for name, one in model.named_modules()}
        self.running: FrameType | None = None
        self.weights: dict[int, int] = {}

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        self.events += 1
        if event == "call" and frame.f_code is CALLS_A_MODULE and self.running is None:
            self.running = frame
            self.note(frame.f_locals["self"], frame)
        elif event == "return" and frame is self.running:
            self.running = None
        elif (event == "return" and frame is self.method) or self.events > _MOST_EVENTS:
            sys.setprofile(None)
            if 2 * sum(self.weights.values()) > sum(one.numel() for one in self.model.parameters()):
                self.log.warn_of_torch(f"most of {self.method.f_code.co_name}")

    def note(self, module: nn.Module, frame: FrameType) -> None:
        weights = {id(one): one.numel() for one in module.parameters()}
        if (name := self.names.get(id(vars(module)))) and weights and frame.f_back and (caller := frame.f_back.f_back):
            self.weights |= weights
            method = self.method.f_code.co_name
            reason = f"{name} ({type(module).__name__}) ran eagerly, because {method} calls it outside forward"
            remedy = f"Set model.{method} = lw.compile(model.{method}), or compile the submodule with inplace=True."
            self.log.ran_eagerly(Cause(reason, f"{caller.f_code.co_filename}:{caller.f_lineno}", remedy), lasts=False)


def watch_method(twin: nn.Module, caller: FrameType, log: CompileLog) -> None:
    """`caller` has asked for a submodule. If it is a method of the twin, the rest of its first call is watched."""
    if not _is_method_of(twin, caller) or sys.getprofile() is not None:
        return
    frames = (frame for frame in _stack(caller) if _is_method_of(twin, frame))
    *_, outermost = frames
    if outermost.f_code not in log.watched:
        log.watched.add(outermost.f_code)
        sys.setprofile(_Watch(outermost, twin, log))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For what a compiled call does in Python, which has its own survey."""
    with contextlib.ExitStack() as stack:
        if isinstance(watch := sys.getprofile(), _Watch):
            stack.callback(sys.setprofile, watch)
            sys.setprofile(None)
        yield


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_method_of(twin: nn.Module, frame: FrameType) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",) and frame.f_locals.get("self") is twin
