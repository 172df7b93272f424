"""Runs a program that was built for a GPU, on torch tensors."""

from __future__ import annotations

import functools
import itertools
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lampwork.ir.indexing import span
from lampwork.ir.sizes import Symbol, evaluator
from lampwork.runtime import actions
from lampwork.runtime.gpu import devices
from lampwork.runtime.gpu.stages import ALIGNMENT, FIRST_FAILURE_SLOT, FLAG_SLOT, GpuKernel, GpuStage, Word
from lampwork.runtime.library import FIRST_ARGUMENT_SLOT
from lampwork.runtime.script import Failure, Script, TorchCall
from lampwork.support.pytorch import aten

_SLOT_BYTES = 8
_CELL_ALIGNMENT = 256
_REMEMBERED_SIZES = 64
_ALIGNED_LOW_BYTES = bytes(range(0, 256, ALIGNMENT))


class _Frame(actions.Frame):
    __slots__ = ("device",)
    alignment = ALIGNMENT

    def allocate(self, slot: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
        allocate = aten.allocate if self.device.index is None else aten.allocate_on_gpu
        self.hold(slot, allocate(shape, strides, dtype, self.device))


class _Measure:
    """Works out the sizes of a stage, checks them, and lays out its arena."""

    def __init__(self, stage: GpuStage, symbols: Mapping[Symbol, int], failures: Sequence[Failure]) -> None:
        self._stage, self._failures = stage, failures
        grouped = (size for _, sizes in (*stage.checks, *stage.cells) for size in sizes)
        self._evaluate = evaluator([*(size for _, size in stage.sizes), *grouped], symbols)

    def __call__(self, slots: array[int]) -> None:
        stage, values, end = self._stage, iter(self._evaluate(slots)), 0
        for slot, _ in stage.sizes:
            slots[slot] = next(values)
        for number, sizes in stage.checks:
            holds, *details = itertools.islice(values, len(sizes))
            if not holds:
                raise self._failures[number].with_details(details)
        for slot, sizes in stage.cells:
            slots[slot] = end
            end += -(-max(0, *itertools.islice(values, len(sizes))) // _CELL_ALIGNMENT) * _CELL_ALIGNMENT
        if stage.cells:
            slots[stage.arena + 1] = end


@dataclass(eq=False)
class GpuProgram:
    script: Script
    stages: tuple[GpuStage, ...]
    kernels: tuple[GpuKernel, ...]
    symbols: dict[Symbol, int]
    """The slot of each."""
    written: frozenset[int]
    """The positions of the arguments that it writes to."""
    assumes_alignment: bool
    device: torch.device
    capability: int
    launcher: bytes
    """`runtime/c/launcher.c` as a shared library, so that no compiler is needed where the program runs."""

    def __post_init__(self) -> None:
        script, inputs = self.script, len(self.script.inputs)
        self._device = devices.open_device(self.device, self.capability, self.launcher)
        self._batches = [self._device.batch(self.kernels, one.table) if one.table else None for one in self.stages]
        self._measures = [_Measure(stage, self.symbols, script.failures) for stage in self.stages]
        loops = {number: one.repeat.condition for number, one in enumerate(self.stages) if one.repeat}
        self._counts = {
            n: evaluator([count], self.symbols) for n, count in loops.items() if not isinstance(count, tuple)
        }
        self._prologue, *self._requests = map(actions.handlers, (script.prologue, *script.requests))
        self._outputs, self._tensors = actions.getter(list(script.outputs)), actions.gatherer(script.inputs)
        self._readers = [actions.symbol_reader(source) for source in script.symbols]
        calls_torch = any(isinstance(action, TorchCall) for action in script.actions)
        self._execute = aten.as_expanded()(GpuProgram._run) if calls_torch else GpuProgram._run

        blank = array("q", bytes(script.slot_count * _SLOT_BYTES))
        blank[FLAG_SLOT] = self._device.faults.address
        blank[FIRST_FAILURE_SLOT] = self._device.faults.enrol(script.failures)
        early = () if script.has_sizes_from_data else self._measures
        self._blank = functools.lru_cache(_REMEMBERED_SIZES)(functools.partial(_with_sizes, blank, inputs, early))
        self._addresses = struct.Struct(f"<{inputs}q")

    def __call__(self, *arguments: Any) -> list[Any]:
        faults = self._device.faults
        faults.raise_any()
        slots = self._blank(*[read(arguments) for read in self._readers])[:]
        addresses = self._addresses.pack(*actions.addresses_of(self._tensors(arguments)))
        frame = _Frame(arguments, slots, self._requests)
        frame.device = self.device
        if self.assumes_alignment and addresses[::_SLOT_BYTES].strip(_ALIGNED_LOW_BYTES):
            self._run_on_copies(frame)
        else:
            self._execute(self, frame, addresses)
        faults.raise_any()
        outputs: list[Any] = self._outputs(frame)
        return outputs

    def _run_on_copies(self, frame: _Frame) -> None:
        """For arguments that start where a vector cannot be loaded from, as a slice may."""
        given, used = frame.arguments, list(frame.arguments)
        moved = [position for position in self.script.inputs if given[position].data_ptr() % ALIGNMENT]
        for position in moved:
            like = given[position]
            layout = like.dtype, like.shape, like.stride(), 0, like.is_conj(), like.is_neg()
            used[position] = aten.window(_memory_of(like).clone(), *layout)
        frame.arguments = used
        self._execute(self, frame, self._addresses.pack(*actions.addresses_of(self._tensors(used))))
        for position in self.written.intersection(moved):
            _memory_of(given[position]).copy_(_memory_of(used[position]))
        frame.arguments = given

    def _run(self, frame: _Frame, addresses: bytes) -> None:
        frame.slots[FIRST_ARGUMENT_SLOT : FIRST_ARGUMENT_SLOT + len(self.script.inputs)] = array("q", addresses)
        for handler in self._prologue:
            handler(frame)
        self._run_stages(frame, 0, len(self.stages))

    def _run_stages(self, frame: _Frame, number: int, end: int) -> None:
        slots = frame.slots
        while number < end:
            stage = self.stages[number]
            if repeat := stage.repeat:
                slots[repeat.counter] = 0
                while self._takes_step(number, repeat.counter, repeat.condition, slots):
                    self._run_stages(frame, number + 1, number + 1 + repeat.body)
                    slots[repeat.counter] += 1
                number += 1 + repeat.body
                continue
            if self.script.has_sizes_from_data:
                for slot, word in stage.reads:
                    slots[slot] = self._read(word, _SLOT_BYTES, slots)
                self._measures[number](slots)
            if stage.cells:
                frame.allocate(stage.arena, (slots[stage.arena + 1],), (1,), torch.uint8)
            for handler in self._requests[number]:
                handler(frame)
            if batch := self._batches[number]:
                batch(slots)
            if stage.waits:
                self._read((FLAG_SLOT, 0), 1, slots)
            number += 1

    def _takes_step(self, number: int, counter: int, condition: Any, slots: array[int]) -> bool:
        if number in self._counts:
            return slots[counter] < self._counts[number](slots)[0]
        return bool(self._read(condition, 1, slots))

    def _read(self, word: Word, size: int, slots: array[int]) -> int:
        """What a failed check let through must not become a size."""
        found = self._device.read(slots[word[0]] + slots[word[1]], size)
        self._device.faults.raise_any()
        return int.from_bytes(found, "little", signed=True)


def _with_sizes(blank: array[int], inputs: int, measures: Sequence[_Measure], *symbols: int) -> array[int]:
    slots, first = blank[:], FIRST_ARGUMENT_SLOT + inputs
    slots[first : first + len(symbols)] = array("q", symbols)
    for measure in measures:
        measure(slots)
    return slots


def _memory_of(tensor: Tensor) -> Tensor:
    """The bytes from its first element to its last."""
    size: Any = span(tuple(tensor.shape), tensor.stride()) * tensor.itemsize
    return aten.window(tensor, torch.uint8, (size,), (1,), 0, False, False)
