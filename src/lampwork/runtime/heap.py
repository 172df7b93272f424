"""The memory of a training step's large tensors on the CPU: those that are saved, and the gradients of weights.

Gradients grow as saved tensors are freed, so the two can share pages. With malloc they do not: it leaves holes where
the saved tensors were, and then gives the gradients' pages back to the system, which must clear them for the next step.

Here a tensor takes the first hole that fits. Idle pages stay mapped, but the system may take them if it runs short. No
page is touched for the first time while another is idle, so the heap is never larger than its tensors have been.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import ctypes
import mmap
import re
import threading
import weakref

import torch
from torch import Tensor

from lampwork.runtime.blocks import prefer_huge_pages
from lampwork.support.pytorch import aten

FEWEST_BYTES = 1 << 19
"""Malloc reuses smaller blocks well enough, and is quicker to ask."""
PAGE = 2 << 20
_FIRST_SEGMENT = 1 << 30
_ALIGNMENT = 64
_BYTES_WORTH_OFFERING = 64 << 20
"""Each offer interrupts every thread of the process."""
_ABSENT, _USED, _OFFERED = b"a", b"u", b"o"
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # a Python that was built for old kernels lacks the name


class _Segment:
    """One mapping. Its places are in bytes from its first whole huge page."""

    def __init__(self, pages: int) -> None:
        self._memory = mmap.mmap(-1, (pages + 1) * PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        prefer_huge_pages(self._memory)
        self._start = -ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) % PAGE
        self.view = memoryview(self._memory)[self._start :]
        self.holes = [(0, pages * PAGE)]
        """In order. Each change is one assignment, so that an interrupt cannot leave two that overlap."""
        self.pages = bytearray(_ABSENT * pages)

    def take(self, size: int) -> int | None:
        """Saved tensors are freed from the top down. So it takes a hole's top, and the rest will join the next."""
        for number, (start, end) in enumerate(self.holes):
            if end - start >= size:
                is_last = end == len(self.pages) * PAGE
                rest = (start + size, end) if is_last else (start, end - size)
                self.holes[number : number + 1] = [rest] * (end - start > size)
                return start if is_last else end - size
        return None

    def touch(self, start: int, end: int) -> int:
        """Returns how many of these pages are new."""
        first, last = start // PAGE, -(-end // PAGE)
        new = self.pages.count(_ABSENT, first, last)
        self.pages[first:last] = _USED * (last - first)
        return new

    def give_back(self, start: int, end: int) -> None:
        before = after = bisect.bisect(self.holes, (start, end))
        if before and self.holes[before - 1][1] == start:
            start, before = self.holes[before - 1][0], before - 1
        if after < len(self.holes) and self.holes[after][0] == end:
            end, after = self.holes[after][1], after + 1
        self.holes[before:after] = [(start, end)]

    def offer(self) -> None:
        """Lets the system take the idle pages, should it need them before they are written again."""
        for first, last in self._idle_runs(_USED):
            self._advise(_MADV_FREE, first, last - first)
            self.pages[first:last] = _OFFERED * (last - first)

    def drop(self, most: int) -> int:
        """Gives the system up to so many idle pages, and returns how many. The last are wanted last, so they go."""
        dropped = 0
        for first, last in reversed(self._idle_runs(_USED + _OFFERED)):
            if count := min(last - first, most - dropped):
                self._advise(mmap.MADV_DONTNEED, last - count, count)
                self.pages[last - count : last], dropped = _ABSENT * count, dropped + count
        return dropped

    def _idle_runs(self, states: bytes) -> list[tuple[int, int]]:
        find, pages = re.compile(b"[%s]+" % states).finditer, bytes(self.pages)
        return [run.span() for start, end in self.holes for run in find(pages, -(-start // PAGE), end // PAGE)]

    def _advise(self, advice: int, page: int, pages: int) -> None:
        with contextlib.suppress(OSError):  # a sandbox may refuse, and so does memory that is locked
            self._memory.madvise(advice, self._start + page * PAGE, pages * PAGE)


class Heap:
    """It lasts as long as any compiled graph with a backward pass does, and a segment as long as its tensors."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._blocks: dict[int, tuple[weakref.ref[memoryview], _Segment, int, int]] = {}
        self._freed = collections.deque[int]()
        self._unoffered = 0
        # Nobody waits for it: the collector may free a tensor while this thread has it, and a fork may copy it locked.
        self._lock = threading.Lock()
        free = weakref.WeakMethod(self._free)
        self._on_free = lambda reference: (method := free()) and method(reference)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        elements = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        size, block = elements * dtype.itemsize, None
        if size >= FEWEST_BYTES and self._lock.acquire(blocking=False):
            try:
                block = self._take(size)
            finally:
                self._lock.release()
        if block is None:
            return aten.allocate_quickly(shape, strides, dtype)
        return aten.restride(torch.frombuffer(block, dtype=dtype), shape, strides)

    def _take(self, size: int) -> memoryview | None:
        self._collect()
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        for segment in self._segments:
            if (start := segment.take(padded)) is not None:
                break
        else:
            pages = max(-(-padded // PAGE), _FIRST_SEGMENT // PAGE, *(2 * len(one.pages) for one in self._segments))
            try:
                self._segments.append(_Segment(pages))
            except OSError:  # torch may still find room, and has the usual error if it does not
                return None
            return self._take(size)
        new = segment.touch(start, start + padded)
        for other in reversed(self._segments):
            new -= other.drop(new) if new else 0
        block = segment.view[start : start + size]
        reference = weakref.ref(block, self._on_free)
        self._blocks[id(reference)] = reference, segment, start, start + padded
        return block

    def _free(self, reference: weakref.ref[memoryview]) -> None:
        self._freed.append(id(reference))
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._freed:
            _, segment, start, end = self._blocks.pop(self._freed.popleft())
            segment.give_back(start, end)
            self._unoffered += end - start
        if self._unoffered >= _BYTES_WORTH_OFFERING:
            self._unoffered = 0
            for segment in self._segments:
                segment.offer()


_current = weakref.ref(Heap())
_making = threading.Lock()


def shared() -> Heap:
    """The heap of this process. It is unmapped when nobody holds it any more."""
    global _current
    with _making:
        if (heap := _current()) is None:
            _current = weakref.ref(heap := Heap())
    return heap


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return (_current() or shared()).allocate(shape, strides, dtype)
