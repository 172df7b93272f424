"""Expands an FX graph to ATen calls, in program order.

Each node runs on fake tensors while a recorder listens. What it did is remembered, so repeated layers cost a lookup.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import tracing
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols, rebind_unbacked

from lampwork.compat import aten_control
from lampwork.compat.aten_calls import Call, Expansion, Ref, Unlowerable
from lampwork.compat.aten_recorder import Recorder, Rules, Snapshot, require_plain, snapshot
from lampwork.compat.symbolic import SYMBOLIC, Numbers
from lampwork.ir.nodes import SourceLine, SymbolSource, leaves, map_leaves
from lampwork.ir.sizes import Symbol, as_atom

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n?(?P<text>.*)')
_PLAIN_CONSTANTS = (bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_TRANSFORMS = re.compile(r"torch\.(_C\.)?_functorch\.(?!autograd_function)|forward_ad|torch\.autograd\.grad$")


def example_of(node: fx.Node) -> Any:
    return node.meta["example_value"] if "example_value" in node.meta else node.meta.get("val")


def expand(graph: fx.GraphModule, rules: Rules, compile_branch: aten_control.Compile) -> Expansion:
    examples = [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
    expander = _Expander(_fake_mode(graph), rules, compile_branch)
    with tracing(None), enable_python_dispatcher(), expander.fake_mode, _modes_restored() as grad_modes:
        arguments = [expander.take_argument(position, example) for position, example in enumerate(examples)]
        expander.arguments = len(arguments)
        outputs = expander.run(graph, arguments)
    if grad_modes[0] != grad_modes[1]:
        expander.expansion.grad_mode = grad_modes[1]
    return expander.finish(outputs)


def _fake_mode(graph: fx.GraphModule) -> FakeTensorMode:
    examples = [leaf for node in graph.graph.nodes for leaf in leaves(example_of(node))]
    if mode := next((leaf.fake_mode for leaf in examples if isinstance(leaf, FakeTensor)), None):
        return mode
    shape_env = next((leaf.node.shape_env for leaf in examples if isinstance(leaf, SYMBOLIC)), None)
    return FakeTensorMode(shape_env=shape_env or ShapeEnv())


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@contextlib.contextmanager
def _modes_restored() -> Iterator[list[bool]]:
    """A graph's nodes may switch grad mode and autocast. Yields a list of the grad modes before and after."""
    grad_modes, autocast = [torch.is_grad_enabled()], _autocast_dtype()
    with torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(grad_modes[0]):
        dtype = torch.get_autocast_dtype("cpu")
        try:
            yield grad_modes
            grad_modes.append(torch.is_grad_enabled())
            if _autocast_dtype() != autocast:
                raise Unlowerable("it leaves autocast changed")
        finally:
            torch.set_autocast_dtype("cpu", dtype)


@dataclass(eq=False)
class _Traced:
    """One tensor object of the user's program."""

    ref: Ref
    pattern: Tensor
    """A fake tensor with its metadata, which equal tensors of other layers share."""
    own: Tensor | None = None
    is_view: bool = False

    @property
    def fake(self) -> Tensor:
        if self.own is None:
            self.own = self.pattern.detach()
        return self.own


@dataclass(frozen=True)
class _Argument:
    number: int


@dataclass
class _Record:
    """What a node did, on storages that are numbered as a `Recorder` numbers them."""

    calls: list[Call]
    result: Any
    """Its tensors are `_Argument`s and `_Traced`s."""
    storages: int


class _Expander:
    def __init__(self, fake_mode: FakeTensorMode, rules: Rules, compile_branch: aten_control.Compile) -> None:
        self.fake_mode, self.rules, self.compile_branch = fake_mode, rules, compile_branch
        self.numbers = Numbers(fake_mode.shape_env)
        self.expansion = Expansion(derived=self.numbers.derived)
        self.records: dict[Hashable, _Record] = {}
        self.storages = self.arguments = 0

    # ---- the graph's edges

    def take_argument(self, position: int, example: Any) -> Any:
        if not isinstance(example, Tensor):
            if isinstance(example, torch.SymInt):
                self.note_symbol(self.numbers.convert(example), SymbolSource(position, "value"))
            elif not isinstance(example, (*_PLAIN_CONSTANTS, float)):
                raise Unlowerable(f"it takes a {type(example).__name__}")
            return example
        require_plain(example)
        ref = self.expansion.inputs[position] = self.convert(snapshot(example, self.new_storage()))
        for dimension, (size, stride) in enumerate(zip(ref.shape, ref.strides, strict=True)):
            self.note_symbol(size, SymbolSource(position, "size", dimension))
            self.note_symbol(stride, SymbolSource(position, "stride", dimension))
        # A float that varies is passed as a tensor, which remembers the symbol that the guards know it by.
        return _Traced(ref, example, example if getattr(example, "item_memo", None) is not None else None)

    def note_symbol(self, size: Any, source: SymbolSource) -> None:
        if isinstance(symbol := as_atom(size), Symbol):
            self.numbers.derived.pop(symbol, None)
            self.expansion.symbols.setdefault(symbol, source)

    def take_constant(self, tensor: Tensor, storage: int) -> Ref:
        ref = self.convert(snapshot(tensor, storage))
        self.expansion.inputs[self.arguments + len(self.expansion.constants)] = ref
        self.expansion.constants.append(tensor)
        return ref

    def finish(self, outputs: Sequence[Any]) -> Expansion:
        def describe(leaf: Any) -> Any:
            return leaf.ref if isinstance(leaf, _Traced) else self.numbers.convert(leaf)

        self.expansion.outputs = tuple(map_leaves(describe, output) for output in outputs)
        self.expansion.whole_outputs = {
            place for place, output in enumerate(outputs) if isinstance(output, _Traced) and not output.is_view
        }
        return self.expansion

    def new_storage(self) -> int:
        self.storages += 1
        return self.storages - 1

    def convert(self, leaf: Any) -> Any:
        if not isinstance(leaf, Snapshot):
            return self.numbers.convert(leaf)
        shape, strides = (tuple(map(self.numbers.convert, sizes)) for sizes in (leaf.shape, leaf.strides))
        offset = self.numbers.convert(leaf.offset)
        return Ref(leaf.storage, leaf.dtype, shape, strides, offset, leaf.conjugate, leaf.negative)

    # ---- nodes

    def run(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                values[node] = self.attribute(graph, str(node.target))
            elif node.op != "placeholder":
                args, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "output":
                    return args[0]
                values[node] = self.call(node, args, dict(keywords))
        raise AssertionError("a graph has an output node")

    def attribute(self, graph: fx.GraphModule, path: str) -> Any:
        value: Any = graph
        for name in path.split("."):
            value = getattr(value, name)
        if not isinstance(value, Tensor):
            return value
        require_plain(value)
        if isinstance(value, FakeTensor):
            raise Unlowerable("it holds a tensor that has no data")
        return _Traced(
            self.take_constant(value, self.new_storage()), self.fake_mode.from_tensor(value, static_shapes=True)
        )

    def call(self, node: fx.Node, args: Any, keywords: Any) -> Any:
        check_function(node)
        function = _function_of(node)
        if isinstance(function, HigherOrderOperator) and (inlined := aten_control.inlined(function, args, keywords)):
            return inlined.finish(self.run(inlined.graph, inlined.arguments))
        if function is aten_control.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]

        tensors = list(dict.fromkeys(leaf for leaf in _leaves((args, keywords)) if isinstance(leaf, _Traced)))
        storages = list(dict.fromkeys(tensor.ref.storage for tensor in tensors))
        key = self.key(node, args, keywords, tensors, storages)
        record = self.records.get(key) or self.record(node, key, args, keywords, tensors, storages)
        storages += [self.new_storage() for _ in range(record.storages - len(storages))]

        def place(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return leaf.on(storages[leaf.storage])
            if isinstance(leaf, _Traced):
                return _Traced(leaf.ref.on(storages[leaf.ref.storage]), leaf.pattern, None, leaf.is_view)
            return tensors[leaf.number] if isinstance(leaf, _Argument) else leaf

        origin = _source_line(node) if record.calls else None
        for call in record.calls:
            parts = map_leaves(place, (call.arguments, call.keywords, call.result))
            self.expansion.calls.append(Call(call.operator, *parts, origin, call.autocast))
        return _map_keeping_type(place, record.result)

    def key(self, node: fx.Node, args: Any, keywords: Any, tensors: list[_Traced], storages: list[int]) -> Hashable:
        """All that can change what a node does, or None."""

        def describe(part: Any) -> Hashable:
            if isinstance(part, _Traced):
                return tensors.index(part)
            if isinstance(part, tuple | list):
                return isinstance(part, tuple), *map(describe, part)
            if isinstance(part, slice):
                return slice, *map(describe, (part.start, part.stop, part.step))
            if isinstance(part, SYMBOLIC):
                return type(part), part.node.expr
            if isinstance(part, float):
                return float, part.hex()
            return (type(part), part) if isinstance(part, _PLAIN_CONSTANTS) else object()

        if any(
            getattr(tensor.own if tensor.own is not None else tensor.pattern, "constant", None) is not None
            for tensor in tensors
        ):
            return None  # torch knows its data, and may compute on that
        refs = tuple(tensor.ref.on(storages.index(tensor.ref.storage)) for tensor in tensors)
        modes = (_autocast_dtype(), torch.is_grad_enabled(), torch.get_default_dtype())
        return node.target, describe(args), tuple(keywords), describe(list(keywords.values())), refs, modes

    def record(
        self, node: fx.Node, key: Hashable, args: Any, keywords: Any, tensors: list[_Traced], storages: list[int]
    ) -> _Record:
        function, autocast, shape_env = _function_of(node), _autocast_dtype(), self.fake_mode.shape_env
        fakes = [tensor.fake for tensor in tensors]
        args, keywords = fx.node.map_aggregate((args, keywords), lambda x: x.fake if isinstance(x, _Traced) else x)
        recorder = Recorder(self.rules, [(tensor.fake, storages.index(tensor.ref.storage)) for tensor in tensors])
        shared = recorder.storages
        with shape_env.ignore_fresh_unbacked_symbols() if shape_env else contextlib.nullcontext():
            try:
                result = aten_control.run(recorder, function, args, keywords, self.compile_branch)
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                raise Unlowerable(f"{node.name} could not be traced: {str(error).partition(chr(10))[0]}") from error
        described = recorder.describe(result)
        if node.meta.get("unbacked_bindings"):
            rebind_unbacked(shape_env, node, result)  # Dynamo's names carry what it has learned about them

        owners: set[int] = set()

        def trace(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if (number := next((n for n, fake in enumerate(fakes) if fake is leaf), None)) is not None:
                return _Argument(number)
            ref = self.convert(recorder.describe(leaf))
            is_view = ref.storage < shared or ref.storage in owners
            owners.add(ref.storage)
            return _Traced(ref, leaf, None, is_view)

        calls = [
            Call(operator, *map_leaves(self.convert, parts), None, autocast) for operator, *parts in recorder.calls
        ]
        record = _Record(calls, _map_keeping_type(trace, result), recorder.storages)
        for storage, constant in recorder.constants.items():
            self.take_constant(constant, self.storages + storage - shared)
        if recorder.changed_a_view:
            for tensor in tensors:
                if tensor.ref in self.expansion.inputs.values() and not tensor.is_view:
                    raise Unlowerable("it changes the shape of an argument in place")
                tensor.ref = self.convert(snapshot(tensor.fake, tensor.ref.storage))
        is_repeatable = recorder.dispatched and not (recorder.constants or recorder.changed_a_view)
        if key is not None and is_repeatable and not _depends_on_data([described, recorder.calls]):
            self.records[key] = record
        return record


def check_function(node: fx.Node) -> None:
    name = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', node.target)}"
    if node.op == "call_module" or (node.op == "call_function" and _TRANSFORMS.search(name)):
        raise Unlowerable(f"it calls {name}")


def _function_of(node: fx.Node) -> Callable[..., Any]:
    target = node.target
    if callable(target):
        return target
    return lambda receiver, *args, **keywords: getattr(receiver, target)(*args, **keywords)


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
    numbers = [n for leaf in leaves(tree) for n in (leaf.shape if isinstance(leaf, Snapshot) else [leaf])]
    return any(isinstance(n, torch.SymFloat) or (isinstance(n, SYMBOLIC) and free_unbacked_symbols(n)) for n in numbers)


def _source_line(node: fx.Node) -> SourceLine | None:
    trace = node.meta.get("stack_trace") or ""
    frame = _FRAME.search(trace, max(trace.rfind('File "'), 0))
    return SourceLine(frame["file"], int(frame["line"]), frame["text"].strip()) if frame else None
