"""Lists the operators that torch runs on this thread. It uses the profiler, since a dispatch mode would change them."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

_autograd: Any = torch._C._autograd
_profiler: Any = torch._C._profiler
_FRAME = re.compile(r"(?P<file>.*)\((?P<line>\d+)\): (?P<function>.*)")
_WITHOUT_ARITHMETIC = re.compile(r"aten::(\w*empty\w*|set_|item|is_nonzero|_local_scalar_dense|\w*size|_?has_\w*)$")

_is_recording = ContextVar("lampwork_records_operators", default=False)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class OperatorCall(NamedTuple):
    name: str
    operations: int
    """An estimate, from the shapes of what it and the operators inside it were given."""
    stack: list[Frame]
    """The innermost first."""


def can_record() -> bool:
    return not _autograd._profiler_enabled()


@contextlib.contextmanager
def recording() -> Iterator[list[OperatorCall]]:
    """The list is filled when the block ends, with the outermost calls that compute on more than one element."""
    calls: list[OperatorCall] = []
    # The flags are for shapes, memory, stacks, arithmetic and modules.
    config = _profiler.ProfilerConfig(
        _profiler.ProfilerState.CPU, True, False, True, True, False, _profiler._ExperimentalConfig()
    )
    _autograd._enable_profiler_legacy(config)
    token = _is_recording.set(True)
    try:
        yield calls
    finally:
        _is_recording.reset(token)
        records = _autograd._disable_profiler_legacy()
    calls += (call for events in records for call in _outermost(events) if call.operations > 1)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _is_recording.get():
            stack.callback(_is_recording.reset, _is_recording.set(False))
            stack.callback(_autograd._enable_record_function, True)
            _autograd._enable_record_function(False)
        yield


def _outermost(events: list[Any]) -> Iterator[OperatorCall]:
    outer, inside = None, 0
    for event in events:
        if event.kind() == "push" and "::" in event.name():
            outer, inside = (event, _operations(event)) if outer is None else (outer, inside + _products(event))
        elif event.kind() == "pop" and outer is not None and event.handle() == outer.handle():
            frames = filter(None, map(_FRAME.fullmatch, outer.stack()))
            yield OperatorCall(
                outer.name(), inside, [Frame(one["file"], int(one["line"]), one["function"]) for one in frames]
            )
            outer = None


def _operations(event: Any) -> int:
    if _only_looks(event.name()):
        return 0
    return _products(event) or max(map(math.prod, event.shapes()), default=0)


def _products(event: Any) -> int:
    """The profiler counts those of matmuls and of `conv2d`. The others here do most of their work unseen."""
    name = event.name().removeprefix("aten::")
    shapes: list[list[int]] = [shape for shape in event.shapes() if shape]
    if name in ("conv1d", "conv3d") or name.startswith("conv_transpose"):
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1]) // max(shapes[0][-len(shapes[1]) + 1], 1)
    if name == "mkldnn_rnn_layer":
        return 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, shapes[1:3]))
    if name.startswith("_scaled_dot_product_flash"):
        return 4 * math.prod(shapes[0]) * shapes[1][-2]
    if name.startswith(("linalg_", "_linalg_")) and "norm" not in name and shapes:
        return math.prod(shapes[0]) * min(shapes[0][-2:])
    return int(event.flops())


@functools.cache
def _only_looks(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None) if name.startswith("aten::") else None
    is_view = packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())
    return is_view or bool(_WITHOUT_ARITHMETIC.match(name)) or name.startswith(("autograd::", "torch::", "profiler::"))
