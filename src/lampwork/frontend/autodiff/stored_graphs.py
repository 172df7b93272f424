"""An FX graph as data, from which a later process can trace the derivatives that the first did not need."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from lampwork.frontend.aten import control
from lampwork.frontend.aten.fake_run import as_number, autocast_dtypes, example_of
from lampwork.frontend.aten.symbolic import SymbolTable
from lampwork.frontend.autodiff.checkpoints import POLICY
from lampwork.ir.aten_calls import Expansion, Ref
from lampwork.ir.sizes import Expr, Symbol, evaluate
from lampwork.runtime.gradients import StoredGraph
from lampwork.support import importable
from lampwork.support.pytorch import literals
from lampwork.support.pytorch.literals import Inexpressible
from lampwork.support.pytorch.state import allow_attention_kernels, attention_kernels

_NEED_NO_EXAMPLES = ("tag_activation_checkpoint", "wrap", "invoke_subgraph", "autograd_function_apply")


def store(graph: fx.GraphModule, example_inputs: Sequence[Any], forward: Expansion, backend: str) -> StoredGraph:
    """It raises `Inexpressible` if the graph holds an object of this process."""
    arguments: list[Any] = []
    for position, (node, real) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True)):
        if isinstance(example := example_of(node), Tensor):
            number: Any = as_number(example)
            hint = None if number is None else number.item_memo.node.hint
            arguments.append((forward.inputs[position], real.requires_grad, real.is_leaf, hint))
        else:
            is_size = isinstance(example, torch.SymInt)
            arguments.append(SymbolTable(example.node.shape_env).convert(example) if is_size else example)
    modes = torch.is_grad_enabled(), _settings(), *autocast_dtypes()
    return StoredGraph(json.dumps(_encode(graph)).encode(), tuple(arguments), modes, fingerprint(forward), backend)


def fingerprint(forward: Expansion) -> str:
    """Two traces that agree in this save the same tensors."""
    outputs = [(one.storage, one.dtype, len(one.shape)) if isinstance(one, Ref) else None for one in forward.outputs]
    names = [str(call.operator) if isinstance(call.operator, OpOverload) else "" for call in forward.calls]
    return hashlib.sha256(repr((outputs, names)).encode()).hexdigest()


@contextlib.contextmanager
def restored(stored: StoredGraph) -> Iterator[tuple[fx.GraphModule, list[Any]]]:
    """The graph and its example inputs, under the modes in which it was traced."""
    graph, examples = _decode(json.loads(stored.nodes)), _Examples()
    grad_mode, settings, on_cpu, on_cuda = stored.modes
    with torch.enable_grad():
        inputs = list(map(examples.make, stored.arguments))
    for node, example in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["example_value"] = example
    with contextlib.ExitStack() as stack:
        stack.callback(_apply, *_settings())
        _apply(*settings)
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        stack.enter_context(torch.autocast("cpu", on_cpu, enabled=bool(on_cpu)))
        stack.enter_context(torch.autocast("cuda", on_cuda, enabled=bool(on_cuda)))
        yield graph, inputs


def _settings() -> tuple[torch.dtype, int, tuple[bool, ...]]:
    """Those that decide which operators a graph comes to. The backward pass may run under others."""
    return torch.get_default_dtype(), torch.get_deterministic_debug_mode(), attention_kernels()


def _apply(default_dtype: torch.dtype, determinism: int, kernels: Sequence[bool]) -> None:
    torch.set_default_dtype(default_dtype)
    torch.set_deterministic_debug_mode(determinism)
    allow_attention_kernels(kernels)


class _Examples(dict[Any, Any]):
    """Makes fake arguments. It has a symbolic integer for each symbol."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)

    def __missing__(self, symbol: Symbol) -> Any:
        source = ConstantSource(symbol.name)
        if symbol.least is None:
            made = self._sizes.create_unspecified_symbol(symbol.hint, source, DimDynamic.DYNAMIC)
        else:
            made = self._sizes.create_symbol(
                symbol.hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=symbol.least < 2
            )
        return self.setdefault(symbol, self._sizes.create_symintnode(made, hint=symbol.hint))

    def make(self, argument: Any) -> Any:
        if not isinstance(argument, tuple):
            return evaluate(argument, self) if isinstance(argument, Expr) else argument
        ref, requires_grad, is_leaf, number = argument
        shape, strides = ([evaluate(size, self) for size in sizes] for sizes in (ref.shape, ref.strides))
        with self._mode:
            fake: Any = torch.empty_strided(shape, strides, dtype=ref.dtype, device=ref.device)
            fake = fake.requires_grad_(requires_grad) if is_leaf else fake.requires_grad_().clone()
        if number is not None:
            made = self._sizes.create_unspecified_symbol(number, ConstantSource(f"f{id(fake)}"), DimDynamic.DYNAMIC)
            fake.item_memo = self._sizes.create_symfloatnode(made, hint=number)
        return fake


# ---- nodes, as JSON


def _encode(graph: fx.GraphModule) -> list[Any]:
    if POLICY in graph.meta:
        raise Inexpressible("it has a checkpoint with a policy")
    numbers = {node: number for number, node in enumerate(graph.graph.nodes)}

    def value(part: Any) -> Any:
        if isinstance(part, fx.Node):
            return numbers[part]
        if isinstance(part, dict):
            return {name: value(item) for name, item in part.items()}
        if isinstance(part, tuple | list):
            return ["tuple" if isinstance(part, tuple) else "list", *map(value, part)]
        if isinstance(part, slice):
            return ["slice", *map(value, (part.start, part.stop, part.step))]
        return ["literal", literals.encode(part)]

    def target(node: fx.Node) -> Any:
        if node.op == "get_attr":
            if not isinstance(held := operator.attrgetter(str(node.target))(graph), fx.GraphModule):
                raise Inexpressible(f"it holds a {type(held).__name__}")
            return _encode(held)
        return _name_of(node.target) if node.op == "call_function" else node.target

    return [(node.op, target(node), value(node.args), value(node.kwargs)) for node in numbers]


@functools.cache
def _name_of(function: Any) -> list[Any]:
    if isinstance(function, OpOverload | OpOverloadPacket):
        return ["import", f"torch:ops.{function}"]
    if (name := control.name_of(function)) in _NEED_NO_EXAMPLES:
        return ["import", f"torch:ops.higher_order.{name}"]
    if getattr(torch, name := getattr(function, "__name__", ""), None) is function:
        return ["import", f"torch:{name}"]
    with contextlib.suppress(Inexpressible):
        return importable.describe(function)
    for owner in ("torch.nn.functional:", "torch:Tensor.", "torch._VF:", f"{getattr(function, '__module__', '')}:"):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if importable.find(described := ["import", owner + name]) is function:
                return described
    raise Inexpressible(f"it calls {name or function}, which cannot be imported")


def _decode(rows: list[Any]) -> fx.GraphModule:
    graph, nodes, held = fx.Graph(), list[fx.Node](), dict[str, Any]()

    def value(part: Any) -> Any:
        if isinstance(part, int):
            return nodes[part]
        if isinstance(part, dict):
            return {name: value(item) for name, item in part.items()}
        if part[0] == "literal":
            return importable.find(part)
        items = list(map(value, part[1:]))
        return slice(*items) if part[0] == "slice" else tuple(items) if part[0] == "tuple" else items

    for op, target, args, keywords in rows:
        name = (
            f"subgraph_{len(held)}"
            if op == "get_attr"
            else importable.find(target)
            if op == "call_function"
            else target
        )
        if op == "get_attr":
            held[name] = _decode(target)
        nodes.append(graph.create_node(op, name, value(args), value(keywords)))
    return fx.GraphModule(held, graph)
