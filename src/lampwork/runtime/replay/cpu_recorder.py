"""Records a graph on the CPU: watches one call to see how long each tensor lives, and plans them into a pool.

Watching finds every alias. A tensor that is still alive after the call, be it an output or something that an operator
has kept, stays out of the pool and is allocated anew each time.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lampwork.runtime.actions import Frame
from lampwork.runtime.executable import Run
from lampwork.runtime.program import Program
from lampwork.runtime.replay import binding
from lampwork.runtime.replay.pools import Allocation, Pool, Pools, place
from lampwork.runtime.replay.split_graph import SplitGraph
from lampwork.runtime.wrappers import rewrapped


def record_on_cpu(
    graph: SplitGraph, arguments: Sequence[Any], *, whole: bool, weights: Sequence[int]
) -> tuple[Sequence[Any], Run]:
    """An operator is Python's to call, so it stays live in a recording of the whole graph too."""
    clock, notes = _Clock(), [_Notes() for _ in graph.steps]
    runs = [
        rewrapped(step.run, functools.partial(_watched, note, clock)) if step.is_fixed else step.run
        for step, note in zip(graph.steps, notes, strict=True)
    ]
    outputs = graph.run_with(runs, arguments)
    clock.tick()
    for note in notes:
        note.tenants = {slot: tenant for slot, tenant in note.tenants.items() if tenant.end is not None}
    return outputs, Recording(graph, notes)


@dataclass
class _Notes:
    """What one step needed."""

    measured: array[int] | None = None
    tenants: dict[int, Allocation] = field(default_factory=dict)


class _Clock:
    def __init__(self) -> None:
        self.now = 0
        self.alive: dict[Allocation, StorageWeakRef] = {}

    def tick(self) -> int:
        self.now += 1
        for tenant in [tenant for tenant, storage in self.alive.items() if storage.expired()]:
            tenant.end = self.now
            del self.alive[tenant]
        return self.now


def _watched(notes: _Notes, clock: _Clock, program: Program) -> Run:
    class WatchedFrame(Frame):
        def allocate(self, slot: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
            super().allocate(slot, shape, strides, dtype)
            storage = self.tensors[slot].untyped_storage()
            notes.tenants[slot] = Allocation(storage.nbytes(), clock.tick())
            clock.alive[notes.tenants[slot]] = StorageWeakRef(storage)

    def run(*arguments: Any) -> Sequence[Any]:
        if (measured := binding.measure(program, arguments)) is None:
            return program(*arguments)
        start = clock.tick()
        cells = {slot: Allocation(measured[slot], start) for slot in program.script.cells}
        notes.measured, notes.tenants = measured, dict(cells)
        outputs = program(*arguments, make_frame=WatchedFrame)
        for cell in cells.values():
            cell.end = clock.now + 1
        return outputs

    return run


class Recording:
    def __init__(self, graph: SplitGraph, notes: list[_Notes]) -> None:
        self._graph, self._notes, self._pools = graph, notes, Pools.shared()
        self.size = place([tenant for note in notes for tenant in note.tenants.values()])

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        pool = self._pools.take()
        outputs = self._graph.run_with(pool.bound.get(self) or self._bind(pool), arguments)
        self._pools.idle.append(pool)  # not after an error, whose traceback may hold tensors in it
        return outputs

    def _bind(self, pool: Pool) -> list[Run]:
        pool.reserve(self.size)
        runs = pool.bound[self] = [step.run for step in self._graph.steps]
        for number, note in enumerate(self._notes):
            if note.measured is not None:
                memory = {slot: pool.memory[one.offset : one.offset + one.size] for slot, one in note.tenants.items()}
                bind = functools.partial(binding.bind, measured=note.measured, memory=memory)
                runs[number] = rewrapped(runs[number], bind)
        return runs
