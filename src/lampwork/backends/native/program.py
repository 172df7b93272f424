"""Runs a built program on torch tensors."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lampwork.compat import aten
from lampwork.errors import LampworkError
from lampwork.ir import nodes
from lampwork.ir.nodes import Node, Value
from lampwork.ir.sizes import Atom, Expr, Shape, as_atom, evaluate, symbols_of
from lampwork.passes.planning import Action, Allocate, Plan, Release
from lampwork.runtime import library
from lampwork.runtime.library import Library

_SLOT_BYTES = 8
_data_ptr = Tensor.data_ptr


class Frame:
    """The state of one call."""

    __slots__ = ("arguments", "error", "requests", "slots", "tensors")

    def __init__(self, arguments: Sequence[Any], slots: array[int], requests: list[list[Deed]]) -> None:
        self.arguments, self.slots, self.requests = arguments, slots, requests
        self.tensors: dict[int, Tensor] = {}
        self.error: BaseException | None = None

    def serve(self, request: int) -> None:
        for deed in self.requests[request]:
            deed(self)

    def hold(self, slot: int, tensor: Tensor) -> None:
        self.tensors[slot] = tensor
        self.slots[slot] = tensor.data_ptr()


Deed: TypeAlias = Callable[[Frame], None]
Getter: TypeAlias = Callable[[Frame], Any]


class Program:
    """All that a call does in Python is decided here once, as closures that do not refer to the graph."""

    def __init__(self, plan: Plan, built: Library | None) -> None:
        binder = _Binder(plan)
        self._library = built
        calls_host = any(isinstance(node, nodes.HostCall) for node in plan.graph.nodes)
        self._execute = aten.as_expanded()(Program._run) if calls_host else Program._run
        self._positions = [node.position for node in plan.inputs]
        self._symbols = [symbol_reader(source) for source in plan.graph.symbols.values()]
        filled = len(self._positions) + len(self._symbols)
        self._pack = struct.Struct(f"{library.FIRST_ARGUMENT_SLOT * _SLOT_BYTES}x{filled}q").pack_into
        self._blank = bytes(plan.slot_count * _SLOT_BYTES)
        self._prologue = [binder.deed(action) for action in plan.prologue]
        self._requests = [[binder.deed(action) for action in stage.actions] for stage in plan.stages]
        self._errors = [(check.error, check.message, len(check.operands) - 1) for check in plan.checks]
        last = plan.graph.nodes[-1]
        assert isinstance(last, nodes.Return)
        self._outputs = [binder.getter(output, last) for output in last.outputs]

    def __call__(self, *arguments: Any) -> list[Any]:
        filled = list(map(_data_ptr, map(arguments.__getitem__, self._positions)))
        if 0 in filled:
            for position in self._positions:
                aten.require_memory(arguments[position])
        filled += [read(arguments) for read in self._symbols]
        slots = array("q", self._blank)
        self._pack(slots, 0, *filled)
        frame = Frame(arguments, slots, self._requests)
        self._execute(self, frame)
        return [output(frame) for output in self._outputs]  # in the caller's grad mode, which a view remembers

    def _run(self, frame: Frame) -> None:
        for deed in self._prologue:
            deed(frame)
        slots = frame.slots.buffer_info()[0]
        if self._library and (status := self._library.run(frame, slots, torch.get_num_threads())):
            raise self._failure(status, frame)

    def _failure(self, status: int, frame: Frame) -> BaseException:
        if status == library.OUT_OF_MEMORY:
            return torch.OutOfMemoryError("not enough memory for the intermediate values of a compiled graph")
        if frame.error is not None:
            error, frame.error = frame.error, None  # its traceback holds the frame
            return error
        kind, message, details = self._errors[status - 1]
        return kind(message.format(*frame.slots[library.FIRST_DETAIL_SLOT :][:details]) if details else message)


def symbol_reader(source: nodes.SymbolSource) -> Callable[[Sequence[Any]], int]:
    position, attribute, dimension = source
    if attribute == "value":
        return lambda arguments: arguments[position]
    method = getattr(Tensor, attribute)
    return lambda arguments: method(arguments[position], dimension)


class _Binder:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.relied_on = {buffer for launch in plan.launches for buffer in launch.buffers}
        """The values whose layout matters. Others pass from torch to torch as they are."""
        for node in plan.graph.nodes:
            parts = [getattr(node, name, ()) for name in ("outputs", "arguments", "keywords")]
            windows = (leaf for leaf in nodes.leaves(parts) if isinstance(leaf, nodes.Window) and not leaf.is_whole)
            self.relied_on.update(plan.writes.owner(node.operands[window.operand]) for window in windows)

    def sizes(self, shape: Shape) -> Callable[[Frame], Sequence[int]]:
        fixed = [size for size in shape if isinstance(size, int)]
        if len(fixed) == len(shape):
            return lambda _: fixed
        parts = [(size, None) if isinstance(size, int) else (0, self.plan.slots[size]) for size in shape]
        return lambda frame: [size if slot is None else frame.slots[slot] for size, slot in parts]

    def tensor(self, value: Value) -> Callable[[Frame], Tensor]:
        if isinstance(node := self.plan.writes.owner(value).node, nodes.Input):
            position = node.position
            return lambda frame: frame.arguments[position]
        slot = self.plan.slot_of(value)
        return lambda frame: frame.tensors[slot]

    def getter(self, tree: Any, node: Node) -> Getter:
        """Rebuilds the arguments of a host call, or an output."""
        if isinstance(tree, nodes.Window):
            return self.window(tree, node.operands[tree.operand])
        if isinstance(tree, nodes.Item):
            tensor = self.tensor(node.operands[tree.operand])
            return lambda frame: tensor(frame).item()
        if isinstance(tree, Expr):
            slot = self.plan.slots[tree]
            return lambda frame: frame.slots[slot]
        if isinstance(tree, tuple | list):
            items, kind = [self.getter(item, node) for item in tree], list if isinstance(tree, list) else tuple
            return lambda frame: kind([item(frame) for item in items])
        if isinstance(tree, dict):
            entries = {name: self.getter(item, node) for name, item in tree.items()}
            return lambda frame: {name: entry(frame) for name, entry in entries.items()}
        return lambda _: tree

    def window(self, window: nodes.Window, value: Value) -> Getter:
        base = self.tensor(value)
        if window.is_whole:
            return base
        shape, strides, offset = self.sizes(window.shape), self.sizes(window.strides), self.sizes((window.offset,))
        dtype, flags = window.dtype, (window.conjugate, window.negative)
        return lambda frame: aten.window(base(frame), dtype, shape(frame), strides(frame), offset(frame)[0], *flags)

    def deed(self, action: Action) -> Deed:
        if isinstance(action, nodes.HostCall):
            return self.call(action)
        value, slot = action.value, self.plan.slot_of(action.value)
        if isinstance(action, Release):
            return lambda frame: frame.tensors.__delitem__(slot)
        assert isinstance(action, Allocate)
        shape, strides, dtype = self.sizes(value.shape), self.sizes(value.strides), value.dtype
        return lambda frame: frame.hold(slot, aten.allocate(shape(frame), strides(frame), dtype))

    def call(self, node: nodes.HostCall) -> Deed:
        function, kept = node.function, node.kept
        arguments, keywords = self.getter(node.arguments, node), self.getter(node.keywords, node)
        receivers = [self.receiver(value, function, node.learns) for value in node.results[len(node.written) :]]

        def call(frame: Frame) -> None:
            returned = nodes.leaves(function(*arguments(frame), **keywords(frame)))
            for receive, place in zip(receivers, kept, strict=True):
                receive(frame, returned[place])

        return call

    def receiver(
        self, value: Value, function: object, learned_symbols: Collection[Atom]
    ) -> Callable[[Frame, Any], None]:
        """Takes one result of a host call, and gives it the layout that the program was compiled for."""
        slot, dtype, is_relied_on = self.plan.slot_of(value), value.dtype, value in self.relied_on
        learned = [
            (dimension, self.plan.slots[size])
            for dimension, size in enumerate(value.shape)
            if as_atom(size) in learned_symbols
        ]
        shape, strides = self.evaluator(value.shape), self.evaluator(value.strides)

        def receive(frame: Frame, leaf: Any) -> None:
            tensor = leaf if isinstance(leaf, Tensor) else torch.tensor(leaf or 0, dtype=dtype, device="cpu")
            for dimension, symbol_slot in learned:
                frame.slots[symbol_slot] = tensor.shape[dimension]
            if isinstance(leaf, Tensor) and not is_relied_on:
                frame.hold(slot, tensor)
                return
            sizes, steps = shape(frame), strides(frame)
            if leaf is not None and (tensor.dtype != dtype or list(tensor.shape) != sizes):
                raise LampworkError(
                    f"{function} returned {tensor.dtype}{list(tensor.shape)}, but its fake kernel says {dtype}{sizes}"
                )
            if leaf is None or aten.is_lazy(tensor) or list(tensor.stride()) != steps:
                tensor = aten.allocate(sizes, steps, dtype).copy_(tensor)
            frame.hold(slot, tensor)

        return receive

    def evaluator(self, shape: Shape) -> Callable[[Frame], list[int]]:
        """Like `sizes`, but from the symbols, since the host may only just have learned one."""
        slots = {symbol: self.plan.slots[symbol.expr] for symbol in symbols_of(*shape)}

        def sizes(frame: Frame) -> list[int]:
            values: dict[Atom, int] = {symbol: frame.slots[slot] for symbol, slot in slots.items()}
            return [evaluate(size, values) for size in shape]

        return sizes
