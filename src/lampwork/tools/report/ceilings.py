"""The most arithmetic and the most reading from memory that this machine's threads can do."""

from __future__ import annotations

import functools
import statistics
import time
from array import array
from typing import NamedTuple

import torch

from lampwork.runtime.library import FIRST_ARGUMENT_SLOT, Library
from lampwork.support.config import resolve
from lampwork.support.pytorch import aten
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.targets.cpu.toolchain import build_library

_MORE_THAN_A_CACHE = 512 << 20
_TRIES = 11
_ENOUGH_FOR_A_TEAM = 1 << 40


class Ceilings(NamedTuple):
    operations_per_second: float
    bytes_per_second: float

    def __str__(self) -> str:
        return f"{self.operations_per_second / 1e9:.0f} GFLOP/s and {self.bytes_per_second / 1e9:.1f} GB/s"


def ceilings_in_force() -> Ceilings:
    """The ceilings for the present instruction set and threads, which are measured once."""
    return _measured_once(resolve().cpu_target, torch.get_num_threads())


def measure_ceilings(cpu_target: str, threads: int) -> Ceilings:
    """Measures the float32 ceilings. Each is the median of a few tries, like the times that it is compared with."""
    flags, source = choose_instruction_set(cpu_target).flags, c_files.find("ceilings.c")[0].read_text()
    library = Library(
        build_library([source], flags, resolve(), support=c_files.RUNTIME, counted=False), aten.parallel_entry()
    )

    def probe(address: int, size: int) -> tuple[int, float]:
        slots = array("q", [0] * FIRST_ARGUMENT_SLOT + [address, size, 0, _ENOUGH_FOR_A_TEAM])
        start = time.perf_counter()
        library.run(None, slots.buffer_info()[0], threads)
        return slots[-2], time.perf_counter() - start

    memory = torch.ones(_MORE_THAN_A_CACHE // 4, dtype=torch.float32, device="cpu")
    operations, multiplying = statistics.median_low(probe(0, 0) for _ in range(_TRIES))
    _, reading = statistics.median_low(probe(memory.data_ptr(), memory.nbytes) for _ in range(_TRIES))
    return Ceilings(operations / multiplying, memory.nbytes / reading)


_measured_once = functools.cache(measure_ceilings)
