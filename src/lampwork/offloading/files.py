"""Weights as views of mapped safetensors files. The mapping is private, so a write never reaches a file."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy
import torch
from torch import Tensor

from lampwork.support import safetensors
from lampwork.support.errors import OffloadError, PackageError
from lampwork.support.pytorch.subclasses import parts

_WILL_NEED, _DONT_NEED, _POPULATE_READ = 3, 4, 22
_PRESENT, _SWAPPED, _OF_A_FILE = 1 << 63, 1 << 62, 1 << 61

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def can_store(weight: Tensor) -> bool:
    return weight.numel() > 0 and all(
        type(part) in (Tensor, torch.nn.Parameter) and part.layout == torch.strided and safetensors.can_hold(part)
        for part in parts(weight).values()
    )


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes the tensors to a new file, one at a time."""
    header, places = safetensors.lay_out({name: safetensors.TensorInfo.of(tensor) for name, tensor in tensors.items()})
    try:
        with path.open("xb") as file:
            file.writelines(safetensors.contents(header, (tensors[name].cpu() for name in places)))
    except OSError as error:  # that of a full disk names no file
        raise OSError(error.errno, error.strerror, str(path)) from None


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._identity = _identity(os.fstat(file.fileno()))
            try:
                self._memory = memoryview(
                    mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
                )
                self.places = safetensors.read_places(self._memory)
            except (PackageError, struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
                raise OffloadError(f"{path} is not a safetensors file that Lampwork can read: {error!r}") from None
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def tensor(self, name: str) -> Tensor:
        place = self.places[name]
        if (dtype := getattr(torch, place.dtype.name, None)) is None:
            raise OffloadError(f"{name} is {place.dtype.name} {place.shape} in {self.path}, which torch cannot hold")
        if not place.size:
            return torch.empty(place.shape, dtype=dtype, device="cpu")
        memory = self._memory[place.start : place.start + place.size]
        is_aligned = place.start % dtype.itemsize == 0
        return torch.frombuffer(memory if is_aligned else bytearray(memory), dtype=dtype).view(place.shape)

    def require_unchanged(self) -> None:
        """What has been cut from a mapped file would crash whoever read it."""
        try:
            is_same = _identity(self.path.stat()) == self._identity
        except OSError as error:
            raise OffloadError(f"the weight file {self.path} is missing: {error.strerror}") from None
        if not is_same:
            raise OffloadError(f"the weight file {self.path} has changed since the model was offloaded")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Pages:
    """The pages of one weight, which a file holds as the tensors of these names."""

    def __init__(self, file: WeightFile, *names: str) -> None:
        self.file = file
        self._spans = [_Span(file.address + file.places[name].start, file.places[name].size) for name in names]

    def bring(self) -> None:
        for span in self._spans:
            span.bring()

    def release(self) -> None:
        for span in self._spans:
            span.release()


class _Span:
    """The pages that lie wholly inside some bytes of memory."""

    def __init__(self, start: int, size: int) -> None:
        self._first = -(-start // mmap.PAGESIZE)
        self._count = max((start + size) // mmap.PAGESIZE - self._first, 0)

    def _advise(self, advice: int) -> bool:
        return not _madvise(self._first * mmap.PAGESIZE, self._count * mmap.PAGESIZE, advice)

    def bring(self) -> None:
        if not self._advise(_POPULATE_READ):  # before Linux 5.14
            self._advise(_WILL_NEED)

    def release(self) -> None:
        """Unless any has been written: that one exists only in memory."""
        if self._count and self._are_as_in_the_file():
            self._advise(_DONT_NEED)

    def _are_as_in_the_file(self) -> bool:
        if sys.platform != "linux":
            return False
        try:
            flags = numpy.fromfile("/proc/self/pagemap", numpy.uint64, self._count, offset=8 * self._first)
        except (OSError, ValueError):
            return False
        return (
            len(flags) == self._count
            and not (((flags & (_PRESENT | _SWAPPED)) != 0) & ((flags & _OF_A_FILE) == 0)).any()
        )
