"""What each launch of a program does, as data: for `time_kernels` to set against the time that it takes."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.sizes import Shape, Size, Symbol


@dataclass(frozen=True)
class KernelCost:
    kernel: str
    """The name of its function in the C."""
    line: str
    shape: Shape
    operations: Size
    bytes: Size
    """The bytes that the kernel reads and writes, each counted once."""


@dataclass(frozen=True)
class Workload:
    jobs: tuple[KernelCost, ...] = ()
    launches: tuple[int, ...] = ()
    """The number of each one's job."""
    symbols: tuple[tuple[Symbol, int], ...] = ()
    """The symbols in the costs, each with its slot."""
