"""Expands an FX graph to ATen calls, in program order.

Each node runs on fake tensors while a recorder listens. What it did is remembered, so repeated layers cost a lookup.
"""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lampwork.frontend.aten import control
from lampwork.frontend.aten.blocks import BlockWriter, can_inline
from lampwork.frontend.aten.examples import sharing
from lampwork.frontend.aten.fake_run import (
    PLAIN_CONSTANTS,
    FakeRun,
    as_number,
    autocast_dtype,
    autocast_dtypes,
    example_of,
    source_line,
)
from lampwork.frontend.aten.recorder import Recorder, Rules, Snapshot, snapshot
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.frontend.aten.traced import TracedTensor
from lampwork.ir.aten_calls import AtenCall, Expansion, Ref, Unlowerable
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves, map_leaves


def expand(graph: fx.GraphModule, rules: Rules, compile_branch: control.Compile) -> Expansion:
    expander = _Expander(graph, rules, compile_branch)
    with expander.faking():
        outputs = expander.run(graph, [expander.argument(*each) for each in enumerate(expander.examples)])
    outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)  # the condition of a loop stands alone
    expansion = expander.expansion
    expansion.outputs = tuple(
        map_leaves(lambda x: x.ref if isinstance(x, TracedTensor) else expander.convert(x), outputs)
    )
    expansion.whole_outputs = {
        n for n, output in enumerate(outputs) if isinstance(output, TracedTensor) and not output.is_view
    }
    expansion.versioned = {position for position, ref in expansion.inputs.items() if expander.writes[ref.storage]}
    returned = [example_of(x) if isinstance(x, fx.Node) else None for x in _leaves(graph.graph.output_node().args)]
    arguments = {ref.storage: expander.examples[position] for position, ref in expansion.inputs.items()}
    expansion.detached_outputs = {
        n
        for n, (output, example) in enumerate(zip(outputs, returned, strict=True))
        if isinstance(output, TracedTensor) and output.is_view and output.ref.storage in arguments
        if isinstance(example, Tensor) and not example.requires_grad
        if arguments[output.ref.storage].requires_grad or not example._is_view()
    }
    shared = sharing(expander.examples)
    expansion.aliased = {position for n, first in enumerate(shared) if n != first for position in (n, first)}
    expansion.is_faithful = all(
        output.ref.strides == expander.convert(snapshot(example, 0)).strides
        for output, example in zip(outputs, returned, strict=True)
        if isinstance(output, TracedTensor) and isinstance(example, Tensor)
    )
    return expansion


@dataclass(frozen=True)
class _Argument:
    number: int


@dataclass
class _Record:
    """What a node did, on storages that are numbered as a `Recorder` numbers them."""

    calls: list[AtenCall]
    result: Any
    """Its tensors are `_Argument`s and `TracedTensor`s."""
    storages: int
    written: list[int]
    is_repeatable: bool


class _Expander(FakeRun):
    def __init__(self, graph: fx.GraphModule, rules: Rules, compile_branch: control.Compile) -> None:
        super().__init__(graph, rules, compile_branch)
        self.records: dict[Hashable, _Record] = {}
        self.storages = 0
        self.writes: Counter[int] = Counter()

    def new_storage(self) -> int:
        self.storages += 1
        return self.storages - 1

    def note_write(self, ref: Ref) -> None:
        self.writes[ref.storage] += 1

    def argument(self, position: int, example: Any) -> Any:
        """Its storage has the number of its position."""
        self.note_argument(position, example, self.new_storage())
        if not isinstance(example, Tensor):
            return example
        return TracedTensor(self.expansion.inputs[position], example, own=as_number(example))

    def constant(self, tensor: Tensor, fake: Tensor) -> TracedTensor:
        ref = self.convert(snapshot(tensor, self.new_storage()))
        self.expansion.constants[ref] = tensor
        return TracedTensor(ref, fake)

    def call(self, node: fx.Node, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
        if function is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        match control.name_of(function):
            case "tag_activation_checkpoint" | "wrap":
                return self.run(args[0], args[1:])
            case "wrap_with_set_grad_enabled":  # this and the next are torch.export's
                with torch.set_grad_enabled(args[0]):
                    return self.run(args[1], args[2:])
            case "wrap_with_autocast":
                with torch.autocast(*args[:4]):
                    return self.run(args[4], args[5:])
            case "invoke_subgraph":
                return self.run(args[0], args[2:])
            case "autograd_function_apply":
                return self.run(args[0], args[2:])[0]
            case "cond" | "while_loop" | "scan" | "map_impl" as name if can_inline(name, node):
                return getattr(BlockWriter(self, node), name)(*args)

        tensors = list(dict.fromkeys(leaf for leaf in _leaves((args, keywords)) if isinstance(leaf, TracedTensor)))
        storages = list(dict.fromkeys(tensor.ref.storage for tensor in tensors))
        key = _key(node, args, keywords, tensors, storages)
        if (record := self.records.get(key)) is None:
            record = self.record(node, function, args, keywords, tensors, storages)
            if key and record.is_repeatable:
                self.records[key] = record
        storages += [self.new_storage() for _ in range(record.storages - len(storages))]
        self.writes.update(storages[storage] for storage in record.written)
        if record.written:
            given = {storage for tensor in tensors if (storage := tensor.ref.storage) in self.expansion.inputs}
            targets = given.intersection(storages[storage] for storage in record.written)
            self.expansion.combined |= {(target, other) for target in targets for other in given - {target}}

        def place(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return leaf.on(storages[leaf.storage])
            if isinstance(leaf, TracedTensor):
                return TracedTensor(place(leaf.ref), leaf.pattern, leaf.is_view)
            return tensors[leaf.number] if isinstance(leaf, _Argument) else leaf

        origin = source_line(node) if record.calls else None
        self.expansion.calls += (call.with_leaves(place, origin, call.autocast) for call in record.calls)
        return _map_keeping_type(place, record.result)

    def record(
        self,
        node: fx.Node,
        function: Callable[..., Any],
        args: Any,
        keywords: Any,
        tensors: list[TracedTensor],
        storages: list[int],
    ) -> _Record:
        autocast, fakes = autocast_dtype(self.device_type), [tensor.fake for tensor in tensors]
        for tensor in tensors:
            # A fake remembers its `item` and its `nonzero` until it is written, and a replayed write passes it by.
            if tensor.writes != self.writes[tensor.ref.storage]:
                tensor.writes = self.writes[tensor.ref.storage]
                aten.note_writes([tensor.fake])
        args, keywords = fx.node.map_aggregate((args, keywords), lambda x: x.fake if isinstance(x, TracedTensor) else x)
        recorder = Recorder(self.rules, [(tensor.fake, storages.index(tensor.ref.storage)) for tensor in tensors])
        with _below_autograd(), recorder:
            result = self.invoke(recorder, node, function, args, keywords)
        owned = set(range(len(storages)))

        def trace(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if (number := next((n for n, fake in enumerate(fakes) if fake is leaf), None)) is not None:
                return _Argument(number)
            ref = self.convert(recorder.describe(leaf))
            traced = TracedTensor(ref, leaf, is_view=ref.storage in owned)
            owned.add(ref.storage)
            return traced

        calls = [call.with_leaves(self.convert, None, autocast) for call in recorder.calls]
        traced = _map_keeping_type(trace, result)
        for storage, constant in recorder.constants.items():
            self.expansion.constants[self.convert(snapshot(constant, self.storages + storage - len(storages)))] = (
                constant
            )
        if recorder.changed_a_view:
            for tensor in tensors:
                ref = self.convert(snapshot(tensor.fake, tensor.ref.storage))
                if ref != tensor.ref and tensor.ref in self.expansion.inputs.values() and not tensor.is_view:
                    raise Unlowerable("it changes the shape of an argument in place")
                tensor.ref = ref
        is_pure = recorder.dispatched and not (recorder.constants or recorder.changed_a_view)
        is_repeatable = is_pure and not _depends_on_data([result, recorder.calls])
        targets = [
            aten.declared_writes(call.operator, call.arguments, call.keywords)
            for call in recorder.calls
            if isinstance(call.operator, aten.Operator)
        ]
        return _Record(calls, traced, recorder.storages, [ref.storage for ref in leaves(targets) if ref], is_repeatable)


@contextlib.contextmanager
def _below_autograd() -> Iterator[None]:
    """There, a composite operator arrives whole. Torch's own guard for this would undo a node's switch of autocast."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, True):
        yield


def _key(node: fx.Node, args: Any, keywords: Any, tensors: list[TracedTensor], storages: list[int]) -> Hashable:
    """A key of everything that can change what a node does, or None if its calls cannot be remembered."""

    def describe(part: Any) -> Any:
        if isinstance(part, TracedTensor):
            return tensors.index(part)
        if isinstance(part, tuple | list):
            return isinstance(part, tuple), *map(describe, part)
        if isinstance(part, slice):
            return slice, *map(describe, (part.start, part.stop, part.step))
        if isinstance(part, SYMBOLIC):
            return type(part), part.node.expr
        if isinstance(part, float):
            return float, part.hex()
        return (type(part), part) if isinstance(part, PLAIN_CONSTANTS) else object()

    if any(tensor.has_known_data for tensor in tensors):
        return None
    refs = tuple(tensor.ref.on(storages.index(tensor.ref.storage)) for tensor in tensors)
    modes = (autocast_dtypes(), torch.is_grad_enabled(), torch.get_default_dtype())
    return node.target, describe(args), tuple(keywords), describe(list(keywords.values())), refs, modes


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(tree, found.append)  # unlike `leaves`, it looks inside slices
    return found


def _map_keeping_type(function: Callable[[Any], Any], tree: Any) -> Any:
    """Later nodes may ask a `torch.Size` or a named tuple for its attributes."""
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [_map_keeping_type(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)


def _depends_on_data(tree: Any) -> bool:
    numbers = [n for leaf in leaves(tree) for n in (leaf.shape if isinstance(leaf, Snapshot | Tensor) else [leaf])]
    return any(isinstance(n, torch.SymFloat) or (isinstance(n, SYMBOLIC) and free_unbacked_symbols(n)) for n in numbers)
