"""Gives a backward program the memory for each large gradient: a leaf's own `grad` where it can, or else the heap's."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lampwork.runtime import heap
from lampwork.support.pytorch import aten, autograd

_current: ContextVar[_Totals] = ContextVar("lampwork_totals")
_threads = weakref.WeakSet[threading.Thread]()
"""Those that have run a backward program. Autograd's own lock on a leaf is out of reach, so one must be alone."""
_lock = threading.RLock()
"""Held while a kernel adds to a leaf's `grad`. A new thread waits for it."""


@dataclass(frozen=True)
class OpenTotal:
    """A program calls this for a tensor to add a gradient to. It also learns whether that holds anything yet."""

    place: int
    dtype: torch.dtype
    must_hold: bool = False
    """Whether a new one is filled with zeros, for a kernel that adds to only some of it."""

    def __call__(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Tensor, bool]:
        totals = _current.get()
        total = totals.open(self.place, (shape, strides, self.dtype))
        if total is not None:
            return total, True
        totals.new[self.place] = total = heap.allocate(shape, strides, self.dtype)
        return total.zero_() if self.must_hold else total, self.must_hold


@dataclass(frozen=True)
class CloseTotal:
    """A program calls this once it has added to a total. It returns None in place of that gradient."""

    def __call__(self, total: Tensor) -> None:
        _current.get().close()


class _Totals:
    def __init__(self, inputs: Sequence[Tensor], operands: Sequence[Tensor], may_accumulate: bool) -> None:
        self._inputs, self._operands, self._may_accumulate = inputs, operands, may_accumulate
        self._is_locked = False
        self.new: dict[int, Tensor] = {}

    def open(self, place: int, layout: tuple[Any, ...]) -> Tensor | None:
        """What has been summed so far. That is the leaf's `grad` if autograd would only add this gradient to it."""
        leaf = self._inputs[place]
        if place in self.new or not (self._may_accumulate and leaf.is_leaf and leaf.requires_grad):
            return self.new.get(place)
        total = leaf.grad
        if type(total) is not Tensor or total.layout != torch.strided or aten.is_lazy(total):
            return None
        if (total.shape, total.stride(), total.dtype) != layout or autograd.has_hooks(leaf):
            return None
        if _memory_of(total) in self._read:
            return None
        self._is_locked = _lock.acquire()
        if sum(thread in _threads for thread in threading.enumerate()) > 1:
            self.close()
            return None
        torch.autograd.graph.increment_version(total)
        return total

    def close(self) -> None:
        if self._is_locked:
            self._is_locked = False
            _lock.release()

    @functools.cached_property
    def _read(self) -> set[int]:
        return set(map(_memory_of, self._operands))


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def receiving(
    run: Callable[[], Sequence[Any]], inputs: Sequence[Tensor], operands: Sequence[Tensor], may_accumulate: bool
) -> list[Any]:
    """The gradients of `inputs`, from a run that reads `operands`. One that was added to a leaf's `grad` is None."""
    if (thread := threading.current_thread()) not in _threads:
        with _lock:
            _threads.add(thread)
    token = _current.set(totals := _Totals(inputs, operands, may_accumulate))
    try:
        grads = run()
    finally:
        totals.close()
        _current.reset(token)
    return [totals.new.pop(place, grad) for place, grad in enumerate(grads)]
