"""Runs a built program on torch tensors."""

from __future__ import annotations

import contextlib
import itertools
import operator
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lampwork.ir.nodes import SymbolSource
from lampwork.ir.sizes import Atom, evaluate
from lampwork.runtime import library, script, signals
from lampwork.runtime.constants import Constants, Prepare, Prepared
from lampwork.runtime.library import EntryPoint, Library
from lampwork.runtime.script import Script
from lampwork.runtime.workload import Workload
from lampwork.support.errors import FakeKernelError
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves

_SLOT_BYTES = 8
_FIRST_ARGUMENT_BYTE = library.FIRST_ARGUMENT_SLOT * _SLOT_BYTES
_data_ptr = Tensor.data_ptr


class TimedRun(NamedTuple):
    """One timed run of a program."""

    workload: Workload
    slots: array[int]
    nanoseconds: array[int]
    """The time that each launch took."""


_timed_runs: ContextVar[list[TimedRun] | None] = ContextVar("lampwork_timed_runs", default=None)


@contextlib.contextmanager
def stopwatch() -> Iterator[list[TimedRun]]:
    """Times the programs that run inside the block, on this thread."""
    token = _timed_runs.set(timed_runs := list[TimedRun]())
    try:
        yield timed_runs
    finally:
        _timed_runs.reset(token)


def is_being_timed() -> bool:
    return _timed_runs.get() is not None


class Frame:
    """The state of one call."""

    __slots__ = ("arguments", "error", "requests", "slots", "tensors")

    def __init__(self, arguments: Sequence[Any], slots: array[int], requests: list[list[Handler]]) -> None:
        self.arguments, self.slots, self.requests = arguments, slots, requests
        self.tensors: dict[int, Tensor] = {}
        self.error: BaseException | None = None

    def serve(self, request: int) -> None:
        for handler in self.requests[request]:
            handler(self)
        self.slots[0] = library.DONE

    def allocate(self, slot: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
        self.tensors[slot] = tensor = aten.allocate_quickly(shape, strides, dtype)
        self.slots[slot] = _data_ptr(tensor)

    def hold(self, slot: int, tensor: Tensor) -> None:
        self.tensors[slot] = tensor
        self.slots[slot] = _data_ptr(tensor)


Handler: TypeAlias = Callable[[Frame], None]
Getter: TypeAlias = Callable[[Frame], Any]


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
        self._pack = struct.Struct(f"{filled}q").pack_into
        if self.constants is None and self.script.frozen is not None:
            self.constants = Constants(self.script.constants, gatherer(self.script.frozen), self._preparation())
        self._blank = self.placed or array("q", bytes(self.script.slot_count * _SLOT_BYTES))
        self._prologue = _handlers(self.script.prologue)
        self._requests = list(map(_handlers, self.script.requests))
        self._outputs = _getter(list(self.script.outputs))
        self._only_outputs = _only_outputs(self.script)
        built = self.library
        self._enter = None if built is None else built.player(calls_host) if self.placed else built.run

    def in_place(self) -> Callable[..., Sequence[Any]]:
        """The quickest way to play a recording, on one thread at a time. Most need no frame and no new slots."""
        outputs = self.script.outputs
        is_plain = not (self.script.actions or self.constants) and _is_fixed(outputs)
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
        filled = _addresses(self._tensors(arguments))
        if self.script.constants:
            filled += prepared.addresses if prepared else [0] * len(self.script.constants)
        for read in self._symbols:
            filled.append(read(arguments))
        slots = self._blank[:]
        self._pack(slots, _FIRST_ARGUMENT_BYTE, *filled)
        return slots

    def __call__(self, *arguments: Any, make_frame: Callable[..., Frame] = Frame) -> list[Any]:
        prepared = self.constants.of(arguments) if self.constants else None  # held until the call ends
        slots = self.slots_for(arguments, prepared)
        if self._only_outputs and self._enter and make_frame is Frame and _timed_runs.get() is None:
            made = []
            for slot, shape, strides, dtype in self._only_outputs:
                made.append(tensor := aten.allocate_quickly(shape, strides, dtype))
                slots[slot] = _data_ptr(tensor)
            if status := self._enter(None, slots.buffer_info()[0], torch.get_num_threads()):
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

    def _timed(self, frame: Frame, timed_runs: list[TimedRun]) -> EntryPoint | None:
        workload = self.script.workload
        if self.placed or not (self.library and workload.launches):
            return self._enter
        timed_runs.append(TimedRun(workload, frame.slots, array("q", [0] * len(workload.launches))))
        return self.library.timer(timed_runs[-1].nanoseconds)

    def _preparation(self) -> Prepare:
        program, built, tensors = self.script, self.library, self._tensors

        def prepare(arguments: Sequence[Any], constants: list[int]) -> None:
            assert built is not None
            slots = array("q", [0] * library.FIRST_ARGUMENT_SLOT + _addresses(tensors(arguments)) + constants)
            slots.extend([0] * (program.slot_count - len(slots)))
            if status := built.preparer()(None, slots.buffer_info()[0], torch.get_num_threads()):
                raise _failure(program, status, Frame(arguments, slots, []))

        return prepare


def _only_outputs(program: Script) -> list[tuple[Any, ...]]:
    """Each output's slot and layout, if Python's only part in a call is to allocate them. That takes no frame."""
    layouts = {
        one.slot: (one.slot, tuple(one.shape), tuple(one.strides), one.dtype)
        for one in program.prologue
        if isinstance(one, script.Allocate) and _is_fixed((one.shape, one.strides))
    }
    slots = [one.slot if isinstance(one, script.SlotTensor) else None for one in program.outputs]
    is_all = len(program.actions) == len(layouts) == len(slots) and layouts.keys() == set(slots)
    return [layouts[slot] for slot in slots if slot is not None] if is_all else []


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    if 0 in (addresses := [*map(_data_ptr, tensors)]):
        for tensor in tensors:
            aten.require_memory(tensor)
    return addresses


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
    failure = program.failures[status - 1]
    details = frame.slots[library.FIRST_DETAIL_SLOT :][: failure.details]
    return failure.error(failure.message.format(*details) if details else failure.message)


def gatherer(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes some items of a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def symbol_reader(source: SymbolSource) -> Callable[[Sequence[Any]], int]:
    position, attribute, dimension = source
    if attribute == "value":
        return operator.itemgetter(position)
    method = getattr(Tensor, attribute)
    return lambda arguments: method(arguments[position], dimension)


def _getter(tree: Any) -> Getter:
    """Builds the arguments of a host call, or the outputs."""
    match tree:
        case script.Slot(number):
            return lambda frame: frame.slots[number]
        case script.Argument(position):
            return lambda frame: frame.arguments[position]
        case script.SlotTensor(slot):
            return lambda frame: frame.tensors[slot]
        case script.TensorItem(base):
            tensor = _getter(base)
            return lambda frame: tensor(frame).item()
        case script.TensorView():
            return _view(tree)
        case tuple() | list() | dict() if _is_fixed(tree):
            return (lambda _: list(tree)) if isinstance(tree, list) else (lambda _: tree)
        case list([script.SlotTensor(slot)]):
            return lambda frame: [frame.tensors[slot]]
        case list():
            items = list(map(_getter, tree))
            return lambda frame: [item(frame) for item in items]
        case tuple():
            as_list = _getter(list(tree))
            return lambda frame: tuple(as_list(frame))
        case dict():
            entries = {name: _getter(item) for name, item in tree.items()}
            return lambda frame: {name: entry(frame) for name, entry in entries.items()}
    return lambda _: tree


def _is_fixed(tree: Any) -> bool:
    varying = script.Slot, script.Argument, script.SlotTensor, script.TensorItem, script.TensorView
    return not any(isinstance(leaf, varying) for leaf in leaves(tree))


def _view(view: script.TensorView) -> Getter:
    base, shape, strides, offset = map(_getter, (view.base, view.shape, view.strides, view.offset))
    dtype, flags = view.dtype, (view.conjugate, view.negative)
    return lambda frame: aten.window(base(frame), dtype, shape(frame), strides(frame), offset(frame), *flags)


def _handlers(actions: Sequence[script.Action]) -> list[Handler]:
    """Neighbours with one layout, such as the layers' keys and values, work it out once."""

    def layout(action: script.Action) -> object:
        return (action.dtype, action.shape, action.strides) if isinstance(action, script.Allocate) else object()

    return [_handler(*group) for _, group in itertools.groupby(actions, layout)]


def _handler(action: script.Action, *alike: Any) -> Handler:
    if isinstance(action, script.TorchCall):
        return _call(action)
    slot = action.slot
    if isinstance(action, script.Release):
        return lambda frame: frame.tensors.__delitem__(slot)
    slots, dtype = [slot, *(other.slot for other in alike)], action.dtype
    get_layout = _getter((tuple(action.shape), tuple(action.strides)))

    def allocate(frame: Frame) -> None:
        shape, strides = get_layout(frame)
        for one in slots:
            frame.allocate(one, shape, strides, dtype)

    return allocate


def _call(call: script.TorchCall) -> Handler:
    function, arguments, keywords = call.function, _getter(call.arguments), _getter(call.keywords)

    def handler(frame: Frame) -> None:
        returned = leaves(function(*arguments(frame), **keywords(frame)))
        for result in call.results:
            frame.hold(result.slot, _received(frame, returned[result.place], result, function))

    return handler


def _received(frame: Frame, leaf: Any, result: script.Result, function: object) -> Tensor:
    """One result of a host call, with the layout that the program was compiled for."""
    tensor = leaf if isinstance(leaf, Tensor) else torch.tensor(leaf or 0, dtype=result.dtype, device="cpu")
    for dimension, slot in result.learned:
        frame.slots[slot] = tensor.shape[dimension]
    values: dict[Atom, int] = {symbol: frame.slots[slot] for symbol, slot in result.symbols}
    shape, strides = ([evaluate(size, values) for size in sizes] for sizes in (result.shape, result.strides))
    if isinstance(leaf, Tensor) and not result.is_relied_on:
        if not (isinstance(function, aten.Operator) and aten.is_built_in(function)):  # Python may have used its sizes
            require_as_traced(tensor, result.dtype, shape, function)
        return tensor
    if leaf is not None:
        require_as_traced(tensor, result.dtype, shape, function)
    if leaf is None or aten.is_lazy(tensor) or list(tensor.stride()) != strides:
        return aten.allocate(shape, strides, result.dtype).copy_(tensor)
    return tensor


def require_as_traced(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int], maker: object) -> None:
    if tensor.dtype != dtype or tensor.shape != tuple(shape):
        raise FakeKernelError(
            f"{maker} returned {tensor.dtype}{list(tensor.shape)}, but its fake kernel says {dtype}{list(shape)}"
        )
