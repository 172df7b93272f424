"""What a server, and the recorder, tell one forward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ForwardContext:
    metadata: Any = None
    replay: bool = True
    key: Hashable = None


_OUTSIDE = ForwardContext()
_current: ContextVar[ForwardContext] = ContextVar("lampwork_forward_context", default=_OUTSIDE)

warming_up: ContextVar[bool] = ContextVar("lampwork_warming_up", default=False)
"""Whether what runs is about to be captured in a CUDA graph, and so should launch the kernels that it will then."""


@contextlib.contextmanager
def forward_context(metadata: Any = None, replay: bool = True, key: Hashable = None) -> Iterator[ForwardContext]:
    """Hands `metadata` to the split operators that run inside the block. It nests, and is local to a thread or task.

    replay: with False, calls are neither recorded nor replayed.
    key: whatever else tells recordings apart, beside their sizes.
    """
    if not isinstance(replay, bool):
        raise ValueError(f"replay must be True or False, not {replay!r}")
    try:
        hash(key)
    except TypeError:
        raise TypeError(f"key must be hashable, and {key!r} is not") from None
    token = _current.set(context := ForwardContext(metadata, replay, key))
    try:
        yield context
    finally:
        _current.reset(token)


def get_forward_context() -> ForwardContext:
    """The innermost context. Outside any, its `metadata` is None."""
    return _current.get()
