"""Runs an FX graph on fake tensors. Expansion and differentiation are both such a walk."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, rebind_unbacked

from lampwork.frontend.aten import control
from lampwork.frontend.aten.recorder import Recorder, Rules, Snapshot, require_plain, snapshot
from lampwork.frontend.aten.repairs import eager_composites, typical_memory_formats
from lampwork.frontend.aten.symbolic import SYMBOLIC, SymbolTable
from lampwork.ir.aten_calls import CPU, Expansion, Ref, Unlowerable
from lampwork.ir.nodes import SourceLine, SymbolSource
from lampwork.ir.sizes import Symbol, as_atom
from lampwork.support.pytorch.differences import backports
from lampwork.support.trees import leaves

PLAIN_CONSTANTS = (bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)

LEAST_SIZES = "lampwork_least_sizes"
"""A key of a graph's `meta`, under which some symbols have a least value."""

_DEVICE_TYPES = ("cpu", "cuda")
_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n?(?P<text>.*)')
_TRANSFORMS = re.compile(r"torch\.(_C\.)?_functorch\.(?!autograd_function)|forward_ad|torch\.autograd\.grad$")


def example_of(node: fx.Node) -> Any:
    return node.meta["example_value"] if "example_value" in node.meta else node.meta.get("val")


def as_number(example: Tensor) -> Tensor | None:
    """A number that varies is passed as a tensor. This is a fresh fake of one, with the symbol that the guards know."""
    number = getattr(example, "item_memo", None)
    if not (isinstance(number, SYMBOLIC) and number.node.has_hint()):
        return None
    fake: Any = example.detach()
    fake.item_memo = number
    return cast(Tensor, fake)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    return tuple(map(autocast_dtype, _DEVICE_TYPES))


def devices_of(graph: fx.GraphModule) -> list[torch.device]:
    """Those of its tensors, with the CPU last."""
    found = (
        one.device
        for node in graph.graph.nodes
        if isinstance(one := node.meta.get("example_value", node.meta.get("val")), Tensor)
    )
    return sorted(dict.fromkeys(found), key=lambda device: device.type == "cpu")


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def source_line(node: fx.Node) -> SourceLine | None:
    trace = node.meta.get("stack_trace") or ""
    frame = _FRAME.search(trace, max(trace.rfind('File "'), 0))
    return SourceLine(frame["file"], int(frame["line"]), frame["text"].strip()) if frame else None


def lift_held_tensors(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Dynamo keeps an optimiser's parameters and state in the graph. This makes them its last arguments."""
    reads = [node for node in graph.graph.nodes if node.op == "get_attr" and isinstance(example_of(node), FakeTensor)]
    held = {node.target: attrgetter(str(node.target))(graph) for node in reads}
    held = {name: tensor for name, tensor in held.items() if not isinstance(tensor, FakeTensor)}
    if not held:
        return graph, []
    lifted = fx.Graph()
    copies = {node: lifted.node_copy(node) for node in graph.graph.find_nodes(op="placeholder")}
    arguments = {name: lifted.placeholder(f"held_{number}") for number, name in enumerate(held)}
    for node in (node for node in reads if node.target in held):
        copies[node] = arguments[node.target]
        copies[node].meta = node.meta
    lifted.output(lifted.graph_copy(graph.graph, copies))
    return fx.GraphModule(graph, lifted), list(held.values())


@contextlib.contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Has fake tensors use the kernels of torch's that take symbolic sizes."""
    with enable_python_dispatcher(), backports(), eager_composites(), typical_memory_formats():
        yield


class FakeRun:
    runs_transforms = False

    def __init__(self, graph: fx.GraphModule, rules: Rules, compile_branch: control.Compile) -> None:
        self.rules, self.compile_branch = rules, compile_branch
        self.examples = [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
        self.fake_mode = fake_mode_of(graph)
        self.device_type = next(iter(devices_of(graph)), CPU).type
        self.numbers = SymbolTable(self.fake_mode.shape_env, graph.meta.get(LEAST_SIZES))
        # Torch's Python kernels handle symbolic sizes. Without any, its C++ ones say just what eager does.
        self.is_symbolic = bool(self.fake_mode.shape_env and self.fake_mode.shape_env.var_to_range)
        self.expansion = Expansion(len(self.examples), derived=self.numbers.derived)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """A graph's nodes may switch grad mode and autocast, and this switches them back."""
        grad_mode, autocast = torch.is_grad_enabled(), autocast_dtypes()
        with contextlib.ExitStack() as stack:
            for name in _DEVICE_TYPES:
                stack.callback(torch.set_autocast_dtype, name, torch.get_autocast_dtype(name))
            for context in (torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(grad_mode), tracing(None)):
                stack.enter_context(context)
            if shape_env := self.fake_mode.shape_env:
                stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
            if self.is_symbolic:
                stack.enter_context(symbolic_kernels())
            stack.enter_context(self.fake_mode)
            yield
            if autocast_dtypes() != autocast:
                raise Unlowerable("it leaves autocast changed")
            if torch.is_grad_enabled() != grad_mode:
                self.expansion.grad_mode = not grad_mode

    def convert(self, leaf: Any) -> Any:
        if not isinstance(leaf, Snapshot):
            return self.numbers.convert(leaf)
        shape, strides = (tuple(map(self.numbers.convert, sizes)) for sizes in (leaf.shape, leaf.strides))
        offset = self.numbers.convert(leaf.offset)
        return Ref(leaf.storage, leaf.dtype, shape, strides, offset, leaf.conjugate, leaf.negative, leaf.device)

    def note_argument(self, position: int, example: Any, storage: int) -> None:
        sources = []
        if isinstance(example, Tensor):
            require_plain(example)
            ref = self.expansion.inputs[position] = self.convert(snapshot(example, storage))
            sources += [(size, SymbolSource(position, "size", n)) for n, size in enumerate(ref.shape)]
            sources += [(stride, SymbolSource(position, "stride", n)) for n, stride in enumerate(ref.strides)]
        elif isinstance(example, torch.SymInt):
            sources.append((self.convert(example), SymbolSource(position, "value")))
        elif not isinstance(example, (*PLAIN_CONSTANTS, float)):
            raise Unlowerable(f"it takes a {type(example).__name__}")
        for size, source in sources:
            if isinstance(symbol := as_atom(size), Symbol):
                self.expansion.symbols.setdefault(symbol, source)

    def run(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(graph, str(node.target))
            elif node.op != "placeholder":
                args, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "output":
                    return args[0]
                try:
                    if not self.runs_transforms and is_transform(node):
                        raise Unlowerable(f"it calls {qualified_name(node)}")
                    values[node] = self.call(node, function_of(node), args, dict(keywords))
                except Unlowerable as obstacle:
                    obstacle.node = node  # the walk of the outermost graph has the last word
                    raise
        raise AssertionError("a graph has an output node")

    def _attribute(self, graph: fx.GraphModule, path: str) -> Any:
        value: Any = graph
        for name in path.split("."):
            value = getattr(value, name)
        if not isinstance(value, Tensor):
            return value
        require_plain(value)
        if isinstance(value, FakeTensor) or value.requires_grad:
            raise Unlowerable("it holds a tensor that is no plain constant")
        return self.constant(value, self.fake_mode.from_tensor(value, static_shapes=True))

    def constant(self, tensor: Tensor, fake: Tensor) -> Any:
        raise NotImplementedError

    def call(self, node: fx.Node, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def invoke(self, recorder: Recorder, node: fx.Node, function: Callable[..., Any], args: Any, keywords: Any) -> Any:
        """Calls a node's function on fake tensors, while a recorder listens."""
        try:
            result = control.run(recorder, function, args, keywords, self.compile_branch)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise Unlowerable(f"{node.name} could not be traced: {first_line(error)}") from error
        if node.meta.get("unbacked_bindings"):
            rebind_unbacked(self.fake_mode.shape_env, node, result)  # Dynamo's names carry what it has learned
        return result


def fake_mode_of(graph: fx.GraphModule) -> FakeTensorMode:
    examples = [leaf for node in graph.graph.nodes for leaf in leaves(example_of(node))]
    if mode := next((leaf.fake_mode for leaf in examples if isinstance(leaf, FakeTensor)), None):
        return mode
    shape_env = next((leaf.node.shape_env for leaf in examples if isinstance(leaf, SYMBOLIC)), None)
    return FakeTensorMode(shape_env=shape_env or ShapeEnv())


def qualified_name(node: fx.Node) -> str:
    return f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', node.target)}"


def is_transform(node: fx.Node) -> bool:
    """Whether it is `torch.autograd.grad`, or a step of a transform of `torch.func`."""
    return node.op == "call_function" and bool(_TRANSFORMS.search(qualified_name(node)))


def function_of(node: fx.Node) -> Callable[..., Any]:
    target = node.target
    if node.op == "call_method":
        return lambda receiver, *args, **keywords: getattr(receiver, str(target))(*args, **keywords)
    if not callable(target):
        raise Unlowerable(f"it calls {qualified_name(node)}")
    return target
