"""Turns a plan into the stages of a GPU's program: each launch's parameters, and what it must wait for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from lampwork.ir import kernel
from lampwork.ir.kernel import Launch, Loops
from lampwork.ir.nodes import Value
from lampwork.ir.sizes import Shape, Size, maximum, minimum
from lampwork.runtime.gpu import stages
from lampwork.runtime.gpu.stages import FIRST_FAILURE_SLOT, FLAG_SLOT, GpuStage, KernelCall, Repeat, Word
from lampwork.targets.planning import Plan, Stage
from lampwork.targets.triton.emitter.kernels import KernelSource, Written

_FLAG = "flag"


def as_sizes(launch: Launch) -> Shape | None:
    """A check that the host can make: a size that is 0 where it fails, and then those of its message."""
    if not (launch.check and isinstance(launch.kernel, Loops)) or launch.kernel.axes:
        return None
    found: list[Size] = []
    for term in launch.kernel.terms[:-1]:
        if term.dtype not in (torch.int64, torch.bool):
            return None
        match term, [found[operand] for operand in term.operands]:
            case kernel.Number(literal=literal), []:
                found.append(int(literal == "True") if term.dtype == torch.bool else int(literal))
            case kernel.IndexValue(at=at), []:
                found.append(at)
            case kernel.Apply(primitive=primitive), [a, *others] if (
                size := _apply(primitive, term.dtype, a, *others)
            ) is not None:
                found.append(size)
            case _:
                return None
    return tuple(found[operand] for operand in launch.kernel.terms[-1].operands)


def _apply(primitive: str, dtype: torch.dtype, a: Size, b: Size = 0, c: Size = 0) -> Size | None:
    """On sizes, with 1 and 0 for true and false."""

    def less(first: Size, second: Size) -> Size:
        return minimum(maximum(second - first, 0), 1)

    differ = less(a, b) + less(b, a)
    if dtype == torch.int64:
        return {"cast": a, "add": a + b, "sub": a - b, "mul": a * b, "select": a * b + (1 - a) * c}.get(primitive)
    comparisons = {"lt": less(a, b), "le": 1 - less(b, a), "ne": differ, "eq": 1 - differ, "cast": differ}
    return (comparisons | {"and": a * b, "or": a + b - a * b, "not": 1 - a}).get(primitive)


class Stager:
    def __init__(self, plan: Plan, written: Mapping[Launch, Written]) -> None:
        """`written` lacks the checks that the host makes."""
        self.plan, self.written, self.slot_count = plan, written, plan.slot_count
        self.kernels: list[KernelSource] = []
        self._first_kernels: dict[tuple[KernelSource, ...], int] = {}
        self._arenas: dict[int, int] = {}
        """For each cell's slot, its arena's."""
        self._numbers = {check: number for number, check in enumerate(plan.checks)}
        self._sizes: dict[Size, int] = {}
        self.stages = tuple(self._stage(number, stage) for number, stage in enumerate(plan.stages))

    def _new_slots(self, count: int) -> int:
        self.slot_count += count
        return self.slot_count - count

    def _stage(self, number: int, stage: Stage) -> GpuStage:
        plan = self.plan
        if loop := stage.loop:
            condition = self._buffer(loop.result) if loop.count is None else loop.count
            return GpuStage(repeat=Repeat(plan.slots[loop.counter.expr], condition, len(plan.body_of(number))))
        arena = self._new_slots(2) if stage.cells else 0
        self._arenas |= {plan.slots[cell]: arena for cell in stage.cells}
        self._sizes = {}
        launches = [launch for launch in stage.launches if launch in self.written]
        calls = list(map(KernelCall, map(self._words, launches), _dependences(plan, launches)))
        on_host = (launch for launch in stage.launches if launch not in self.written)
        sizes = {plan.slots[size]: size for size in stage.sizes} | {slot: size for size, slot in self._sizes.items()}
        return GpuStage(
            tuple((plan.slots[read.symbol.expr], self._buffer(read.operands[0])) for read in stage.reads),
            tuple(sizes.items()),
            tuple((self._numbers[one.check], found) for one in on_host if one.check and (found := as_sizes(one))),
            tuple((plan.slots[cell], tuple(cell.sizes)) for cell in stage.cells),
            arena,
            stages.as_table(calls),
            any(launch.check and not launch.buffers for launch in launches),
        )

    def _buffer(self, value: Value) -> Word:
        return (slot := self.plan.slot_of(value)), self._arenas.get(slot, 0)

    def _size(self, size: Size) -> int:
        return self._sizes.get(size) or self._sizes.setdefault(size, self._new_slots(1))

    def _words(self, launch: Launch) -> list[Word]:
        variants, choice, programs, symbols = self.written[launch]
        if (first := self._first_kernels.setdefault(variants, len(self.kernels))) == len(self.kernels):
            self.kernels += variants
        words = [(self._size(first + choice), 0), (self._size(programs), 0), *map(self._buffer, launch.buffers)]
        words += ((self.plan.slots[symbol.expr], 0) for symbol in symbols)
        if launch.check:
            words += (FLAG_SLOT, 0), (FIRST_FAILURE_SLOT, self._size(self._numbers[launch.check] + 1))
        return words


def _dependences(plan: Plan, launches: Sequence[Launch]) -> Iterator[list[int]]:
    """For each launch, the earlier ones that it must wait for, but for those that it waits for through another."""
    writers: dict[object, int] = {}
    readers: defaultdict[object, list[int]] = defaultdict(list)
    ancestors: list[int] = []  # a bit for each
    for number, launch in enumerate(launches):
        touched, written = plan.places(launch.buffers), {*plan.places(launch.written), *[_FLAG] * bool(launch.check)}
        earlier = {writers[place] for place in touched | written if place in writers}
        earlier.update(reader for place in written for reader in readers.pop(place, ()))
        direct, reached = [], 0
        for other in sorted(earlier, reverse=True):
            if not reached >> other & 1:
                direct.append(other)
                reached |= ancestors[other] | 1 << other
        ancestors.append(reached)
        for place in touched - written:
            readers[place].append(number)
        writers |= dict.fromkeys(written, number)
        yield direct
