"""Runs a built program on torch tensors."""

from __future__ import annotations

import contextlib
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lampwork.runtime import calling, library, script, signals
from lampwork.runtime.actions import Frame, addresses_of, gatherer, getter, handlers, is_fixed, symbol_reader
from lampwork.runtime.constants import Constants, Prepare, Prepared
from lampwork.runtime.library import EntryPoint, Library
from lampwork.runtime.script import Script
from lampwork.runtime.workload import Workload
from lampwork.support.pytorch import aten

_SLOT_BYTES = 8
_FIRST_ARGUMENT_BYTE = library.FIRST_ARGUMENT_SLOT * _SLOT_BYTES
_data_ptr, _threads = Tensor.data_ptr, torch.get_num_threads


class TimedLaunch(NamedTuple):
    job: int
    nanoseconds: int
    repeats: int
    tasks: int
    busy_nanoseconds: int


class TimedRun(NamedTuple):
    """One timed run of a program."""

    workload: Workload
    slots: array[int]
    nanoseconds: array[int]
    """For each launch in turn: its time; then how often each ran; and in a simulation its tasks, and their time."""

    @property
    def launches(self) -> Iterator[TimedLaunch]:
        """Each that ran. Those of a frozen program's preparation do not."""
        for number, job in enumerate(jobs := self.workload.launches):
            taken, repeats, tasks, busy = self.nanoseconds[number :: len(jobs)]
            if taken or tasks:
                yield TimedLaunch(job, taken, max(repeats, 1), tasks, busy)  # older packages do not count repeats


class _Stopwatch(list[TimedRun]):
    threads: int | None


_timed_runs: ContextVar[_Stopwatch | None] = ContextVar("lampwork_timed_runs", default=None)


@contextlib.contextmanager
def stopwatch(threads: int | None = None) -> Iterator[list[TimedRun]]:
    """Times the programs that run inside the block, on this thread; or simulates them on some number of threads."""
    token = _timed_runs.set(timed_runs := _Stopwatch())
    timed_runs.threads = threads
    try:
        yield timed_runs
    finally:
        _timed_runs.reset(token)


def is_being_timed() -> bool:
    return _timed_runs.get() is not None


@dataclass(eq=False)
class Program:
    """A library with its script. All that a call does in Python is prepared here once, as closures."""

    script: Script
    library: Library | None
    placed: array[int] | None = field(default=None, metadata={"stored": False})
    """For a recording, the slots with every size measured and every cell placed."""
    constants: Constants | None = field(default=None, metadata={"stored": False})

    def __post_init__(self) -> None:
        calls_host = any(isinstance(action, script.TorchCall) for action in self.script.actions)
        self._execute = aten.as_expanded()(Program._run) if calls_host else Program._run
        self._tensors = gatherer(self.script.inputs)
        self._symbols = [] if self.placed else [symbol_reader(source) for source in self.script.symbols]
        filled = len(self.script.inputs) + len(self.script.constants) + len(self._symbols)
        self._last_filled = library.FIRST_ARGUMENT_SLOT + filled
        self._takes_only_tensors = filled == len(self.script.inputs)
        self._pack = struct.Struct(f"{filled}q").pack_into
        if self.constants is None and self.script.frozen is not None:
            self.constants = Constants(self.script.constants, gatherer(self.script.frozen), self._preparation())
        self._blank = self.placed or array("q", bytes(self.script.slot_count * _SLOT_BYTES))
        self._prologue = handlers(self.script.prologue)
        self._requests = list(map(handlers, self.script.requests))
        self._outputs = getter(list(self.script.outputs))
        self._only_outputs = _only_outputs(self.script)
        built = self.library
        self._address = None if built is None or self.placed else built.address_of_run
        self._enter = None if built is None else built.player(calls_host) if self.placed else built.run

    def in_place(self) -> Callable[..., Sequence[Any]]:
        """The quickest way to play a recording, on one thread at a time. Most need no frame and no new slots."""
        outputs = self.script.outputs
        is_plain = not (self.script.actions or self.constants) and is_fixed(outputs)
        if not (is_plain and self._enter):
            return self
        slots, enter, pack, tensors, threads = (
            self._blank[:],
            self._enter,
            self._pack,
            self._tensors,
            torch.get_num_threads,
        )
        address = slots.buffer_info()[0]

        def play(*arguments: Any) -> Sequence[Any]:
            if 0 in (filled := [*map(_data_ptr, tensors(arguments))]):
                return self(*arguments)
            pack(slots, _FIRST_ARGUMENT_BYTE, *filled)
            if status := enter(None, address, threads()):
                failure, slots[0] = _failure(self.script, status, Frame(arguments, slots, [])), library.DONE
                raise failure
            return outputs

        return play

    def slots_for(self, arguments: Sequence[Any], prepared: Prepared | None = None) -> array[int]:
        slots, tensors, native = self._blank[:], self._tensors(arguments), calling.native
        is_gathered = native and native.gather(slots, library.FIRST_ARGUMENT_SLOT, tensors)
        if is_gathered and self._takes_only_tensors:
            return slots
        filled = [] if is_gathered else addresses_of(tensors)
        if self.script.constants:
            filled += prepared.addresses if prepared else [0] * len(self.script.constants)
        for read in self._symbols:
            filled.append(read(arguments))
        slots[self._last_filled - len(filled) : self._last_filled] = array("q", filled)
        return slots

    def __call__(self, *arguments: Any, make_frame: Callable[..., Frame] = Frame) -> list[Any]:
        prepared = self.constants.of(arguments) if self.constants else None  # held until the call ends
        slots = self.slots_for(arguments, prepared)
        if self._only_outputs and self._address and make_frame is Frame and _timed_runs.get() is None:
            made = []
            for slot, shape, strides, dtype in self._only_outputs:
                made.append(tensor := aten.allocate_quickly(shape, strides, dtype))
                slots[slot] = _data_ptr(tensor)
            if native := calling.native:
                status = native.enter(*self._address, None, slots.buffer_info()[0], _threads())
            else:
                status = self._enter(None, slots.buffer_info()[0], _threads())  # type: ignore[misc]
            if status:
                raise _failure(self.script, status, Frame(arguments, slots, []))
            return made
        self._execute(self, frame := make_frame(arguments, slots, self._requests))
        outputs: list[Any] = self._outputs(frame)  # in the caller's grad mode, which a view remembers
        return outputs

    def _run(self, frame: Frame) -> None:
        for handler in self._prologue:
            handler(frame)
        enter = self._enter if (timed_runs := _timed_runs.get()) is None else self._timed(frame, timed_runs)
        if enter and (status := enter(frame, frame.slots.buffer_info()[0], torch.get_num_threads())):
            raise _failure(self.script, status, frame)

    def _timed(self, frame: Frame, timed_runs: _Stopwatch) -> EntryPoint | None:
        workload = self.script.workload
        if self.placed or not (self.library and workload.launches):
            return self._enter
        timed_runs.append(TimedRun(workload, frame.slots, array("q", [0] * 4 * len(workload.launches))))
        timer, simulated = (
            self.library.timer(timed_runs[-1].nanoseconds, simulates=bool(timed_runs.threads)),
            timed_runs.threads,
        )
        return lambda frame, slots, threads: timer(frame, slots, simulated or threads)

    def _preparation(self) -> Prepare:
        program, built, tensors = self.script, self.library, self._tensors

        def prepare(arguments: Sequence[Any], constants: list[int]) -> None:
            assert built is not None
            slots = array("q", [0] * library.FIRST_ARGUMENT_SLOT + addresses_of(tensors(arguments)) + constants)
            slots.extend([0] * (program.slot_count - len(slots)))
            if status := built.preparer()(None, slots.buffer_info()[0], torch.get_num_threads()):
                raise _failure(program, status, Frame(arguments, slots, []))

        return prepare


def _only_outputs(program: Script) -> list[tuple[Any, ...]]:
    """Each output's slot and layout, if Python's only part in a call is to allocate them. That takes no frame."""
    layouts = {
        one.slot: (one.slot, tuple(one.shape), tuple(one.strides), one.dtype)
        for one in program.prologue
        if type(one) is script.Allocate and is_fixed((one.shape, one.strides))
    }
    slots = [one.slot if isinstance(one, script.SlotTensor) else None for one in program.outputs]
    is_all = len(program.actions) == len(layouts) == len(slots) and layouts.keys() == set(slots)
    return [layouts[slot] for slot in slots if slot is not None] if is_all else []


def _failure(program: Script, status: int, frame: Frame) -> BaseException:
    if status == library.OUT_OF_MEMORY:
        return torch.OutOfMemoryError("not enough memory for the intermediate values of a compiled graph")
    if status == library.INTERRUPTED:
        return signals.interruption()
    if status == library.HOST_FAILED and frame.error is None:  # a signal's handler raised before the request began
        return KeyboardInterrupt()
    if frame.error is not None:
        error, frame.error = frame.error, None  # its traceback holds the frame
        return error
    return program.failures[status - 1].with_details(frame.slots[library.FIRST_DETAIL_SLOT :])
