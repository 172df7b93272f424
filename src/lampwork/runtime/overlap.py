"""Whether an argument that is written shares memory with another."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lampwork.ir.nodes import SymbolSource
from lampwork.runtime.actions import gatherer, symbol_reader


class OverlappingOperands(RuntimeError):
    """Raised before a program runs, where only eager knows whether to raise and what comes out."""


def overlaps(arguments: Sequence[Any], tensors: Sequence[int], written: Collection[int]) -> bool:
    end_of_any = end_of_written = 0
    for start, end, position in sorted([(*_byte_range(arguments[position]), position) for position in tensors]):
        if start < end and start < (end_of_any if position in written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        end_of_written = max(end_of_written, end) if position in written else end_of_written
    return False


def overlaps_in_part(one: Tensor, other: Tensor) -> bool:
    return not one.is_set_to(other) and overlaps((one, other), (0, 1), (0,))


class _Placement(NamedTuple):
    """Where the arguments lay in a call that had no overlap."""

    addresses: list[int]
    sizes: list[int]
    written: list[tuple[int, int]]
    """Byte ranges, in order, and none empty."""

    def is_written(self, start: int, end: int) -> bool:
        before = bisect.bisect_left(self.written, (end,))
        return start < end and before > 0 and start < self.written[before - 1][1]


class OverlapCheck:
    """A quick `overlaps` for repeated calls. It looks only at the arguments that have moved since the last."""

    def __init__(self, tensors: Sequence[int], written: frozenset[int], symbols: Sequence[SymbolSource]) -> None:
        self._tensors, self._written = tensors, written
        self._gather, self._readers = gatherer(tensors), [symbol_reader(source) for source in symbols]
        self._last: _Placement | None = None

    def finds_any(self, arguments: Sequence[Any]) -> bool:
        addresses = [*map(Tensor.data_ptr, self._gather(arguments))]
        sizes = [read(arguments) for read in self._readers]
        if (last := self._last) and sizes == last.sizes:
            if addresses == last.addresses:
                return False
            moved = [*itertools.compress(self._tensors, map(operator.ne, addresses, last.addresses))]
            if self._written.isdisjoint(moved) and not any(last.is_written(*_byte_range(arguments[n])) for n in moved):
                self._last = _Placement(addresses, sizes, last.written)
                return False
        if overlaps(arguments, self._tensors, self._written):
            return True
        ranges = [_byte_range(arguments[position]) for position in self._tensors if position in self._written]
        self._last = _Placement(addresses, sizes, sorted((start, end) for start, end in ranges if start < end))
        return False


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
