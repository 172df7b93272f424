"""The memory that recordings on the CPU share. There is a pool for each call that is running."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from lampwork.runtime.executable import Run

_ALIGNMENT = 64


@dataclass(eq=False)
class Allocation:
    """Some bytes, and the span of time in which they are in use."""

    size: int
    start: int
    end: int | None = None
    offset: int = 0


def place(tenants: Sequence[Allocation]) -> int:
    """Gives each the lowest offset that is free, in order of arrival. Returns the bytes that they need together."""
    present: list[Allocation] = []
    for tenant in tenants:
        present = [other for other in present if other.end is None or other.end > tenant.start]
        for other in sorted(present, key=lambda other: other.offset):
            if other.offset >= tenant.offset + tenant.size:
                break
            tenant.offset = -(-(other.offset + other.size) // _ALIGNMENT) * _ALIGNMENT
        present.append(tenant)
    return max((tenant.offset + tenant.size for tenant in tenants), default=0)


class Pool:
    def __init__(self) -> None:
        self.memory = torch.UntypedStorage(0, device="cpu")
        self.bound: weakref.WeakKeyDictionary[object, list[Run]] = weakref.WeakKeyDictionary()
        """For each recording, its steps as they run in this memory."""

    def reserve(self, size: int) -> None:
        if size > self.memory.nbytes():
            self.bound.clear()
            self.memory = torch.UntypedStorage(size, device="cpu")


class Pools:
    """The pools of all recordings. They live as long as any recording."""

    _shared: ClassVar[weakref.WeakValueDictionary[None, Pools]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.idle: deque[Pool] = deque()

    @classmethod
    def shared(cls) -> Pools:
        return cls._shared.setdefault(None, cls())

    def take(self) -> Pool:
        try:
            return self.idle.pop()
        except IndexError:
            return Pool()
