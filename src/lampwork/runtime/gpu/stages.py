"""A GPU's side of a program, as plain data: its kernels, and the stages that launch them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lampwork.ir.sizes import Shape, Size

ALIGNMENT = 16
"""In bytes: what kernels assume of the address of a buffer."""
FLAG_SLOT, FIRST_FAILURE_SLOT = 1, 2
"""They hold the address that a failed check is reported at, and what to add to the check's number."""

Word: TypeAlias = tuple[int, int]
"""Two slots, whose sum is the value: an arena and an offset, or anything else and slot 0, which is zero."""
Batch: TypeAlias = Callable[["array[int]"], None]
"""Launches the kernels of a stage, given a call's slots."""


@dataclass(frozen=True)
class GpuKernel:
    name: str
    image: bytes
    """A cubin, or for the interpreter, Triton source."""
    parameters: tuple[str, ...]
    """Their types, as Triton spells them. Each takes eight bytes."""
    threads: int
    shared_bytes: int


class KernelCall(NamedTuple):
    words: Sequence[Word]
    """The kernel's number, how many programs run it, and then its parameters."""
    after: Sequence[int]
    """The earlier calls of its stage that it must wait for."""


def as_table(calls: Sequence[KernelCall]) -> tuple[int, ...]:
    """In the form that `runtime/c/launcher.c` reads."""
    rows = ((len(words), len(after), *(slot for word in words for slot in word), *after) for words, after in calls)
    return tuple(number for row in rows for number in row)


def calls_in(table: Sequence[int]) -> Iterator[KernelCall]:
    numbers = iter(table)
    for words in numbers:
        waits = next(numbers)
        yield KernelCall([(next(numbers), next(numbers)) for _ in range(words)], [next(numbers) for _ in range(waits)])


@dataclass(frozen=True)
class Repeat:
    counter: int
    condition: Size | Word
    """How many steps it takes, or the address of a boolean that says whether to take another."""
    body: int
    """How many later stages it repeats."""


@dataclass(frozen=True)
class GpuStage:
    """The parts happen in this order. The script's request comes just before the launches."""

    reads: tuple[tuple[int, Word], ...] = ()
    """The slot of each symbol that is read from data, and the address of its value."""
    sizes: tuple[tuple[int, Size], ...] = ()
    checks: tuple[tuple[int, Shape], ...] = ()
    """Those that depend on sizes alone: each one's number, a size that must not be 0, and those of its message."""
    cells: tuple[tuple[int, Shape], ...] = ()
    """Each one's slot, which gets its offset in the arena, and the bytes of the values that use it."""
    arena: int = 0
    """The slot of the arena's address. The next one gets its size."""
    table: tuple[int, ...] = ()
    waits: bool = False
    """Whether it has a check on the device that later sizes rest on."""
    repeat: Repeat | None = None
