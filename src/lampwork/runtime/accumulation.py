"""Takes each large gradient from a backward program as soon as it is complete."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lampwork.support.pytorch import autograd

_receiver: ContextVar[Callable[[int, Tensor], None]] = ContextVar("lampwork_receiver")
_lock = threading.Lock()


@dataclass(frozen=True)
class Deliver:
    """A backward program calls this with a gradient, and returns None in its place."""

    place: int

    def __call__(self, grad: Tensor) -> None:
        _receiver.get()(self.place, grad)


def receiving(run: Callable[[], Sequence[Any]], inputs: Sequence[Tensor], may_accumulate: bool) -> list[Any]:
    """The gradients of `inputs`. One that autograd would only add to a leaf's `grad` is added here, and is None."""
    delivered = {}

    def receive(place: int, grad: Tensor) -> None:
        leaf = inputs[place]
        total = leaf.grad if may_accumulate and leaf.is_leaf and leaf.requires_grad else None
        is_plain = type(total) is Tensor and (total.layout, total.dtype) == (torch.strided, grad.dtype)
        if total is not None and is_plain and not autograd.has_hooks(leaf):
            with _lock:
                total.add_(grad)
        else:
            delivered[place] = grad

    token = _receiver.set(receive)
    try:
        grads = run()
    finally:
        _receiver.reset(token)
    return [delivered.pop(place, grad) for place, grad in enumerate(grads)]
