"""Large blocks of memory, such as what a frozen program keeps."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterable

_ALIGNMENT = 64
_libc = ctypes.PyDLL(None)


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """An offset for each size, and the bytes that they take together."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return offsets, end


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def prefer_huge_pages_at(address: int, size: int) -> None:
    """For a new tensor that has a mapping of its own, where each small page would cost a fault."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), mmap.MADV_HUGEPAGE)


class Block:
    """Memory in huge pages where the system allows, since every call reads all of it."""

    def __init__(self, size: int) -> None:
        try:
            self._memory = mmap.mmap(-1, size + _ALIGNMENT, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot have {size} bytes for frozen weights: {error.strerror}") from None
        prefer_huge_pages(self._memory)
        self.view = memoryview(self._memory)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
