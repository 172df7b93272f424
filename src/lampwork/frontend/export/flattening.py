"""Turns an `ExportedProgram` into a graph that a backend takes, in that program's own shape environment.

The graph's arguments are the symbols, then the weights, then the tensors among the inputs. Its outputs are tensors that
share no memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from lampwork.frontend.aten.examples import symbols_in
from lampwork.frontend.aten.fake_run import LEAST_SIZES, example_of, fake_mode_of
from lampwork.frontend.aten.symbolic import SYMBOLIC, SymbolTable
from lampwork.frontend.aten.unwrapping import is_wrapper, unwrap
from lampwork.frontend.export import functional_wrappers, layouts, size_limits
from lampwork.frontend.export.size_limits import COMPARISONS
from lampwork.ir.aten_calls import Expansion
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import aten, subclasses
from lampwork.support.pytorch.custom_operators import only_overload
from lampwork.support.trees import leaves

_aten = torch.ops.aten
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_LARGEST = sympy.Integer(2**48)


class SizeSource(NamedTuple):
    """A size of an input, or with dimension -1 the input itself, is `factor * symbol + offset` and lies in a range."""

    input: int
    dimension: int
    factor: int
    offset: int
    least: int
    most: int


@dataclass
class Flattened:
    graph: fx.GraphModule
    sources: list[SizeSource] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    """Each weight once, under the first of its names."""
    names: dict[str, str] = field(default_factory=dict)
    """For every name of a weight, the first of that weight's names."""
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    """These two have a leaf for `packaging/trees.py`, for each of the user's."""
    devices: list[torch.device] = field(default_factory=list)

    def require_unshared(self, written: Collection[int]) -> None:
        """A package gives each weight memory of its own. `written` are positions among the graph's arguments."""
        names = (name for position, name in enumerate(self.weights, len(self.sources)) if position in written)
        require_unshared(self.weights, names)


def require_unshared(weights: Mapping[str, Tensor], written: Iterable[str]) -> None:
    for name in written:
        for other_name, other in weights.items():
            if other is not weights[name] and _share_memory(weights[name], other):
                raise PackageError(
                    f"the model writes to {name}, which shares memory with {other_name}; "
                    "keep one buffer, and take the view of it in `forward`"
                )


def identity_of(weight: Tensor, name: str) -> Hashable:
    """Equal for two tensors that are one weight."""
    return weight.data_ptr() or name, weight.dtype, weight.shape, weight.stride()


def _share_memory(one: Tensor, other: Tensor) -> bool:
    def byte_range(x: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * bool(x.numel())

    (start, end), (other_start, other_end) = byte_range(one), byte_range(other)
    return one.device == other.device and max(start, other_start) < min(end, other_end)


def flatten(program: ExportedProgram) -> Flattened:
    return _Flattener(program).flatten()


class _Flattener:
    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.graph = program, fx.Graph()
        self.fake_mode: FakeTensorMode = fake_mode_of(program.graph_module)
        self.copies: dict[fx.Node, Any] = {}
        self.by_name: dict[str, fx.Node] = {}
        """What a mutation's target is."""
        self.floors = size_limits.floors(_all_nodes(program), program.graph_module.meta.get(COMPARISONS, ()))
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
        self.specs = [(spec, node) for spec, node in specs if spec.kind is not InputKind.TOKEN]
        self.copies |= {node: None for spec, node in specs if spec.kind is InputKind.TOKEN}  # order is kept anyway

    def flatten(self) -> Flattened:
        result = Flattened(self.program.graph_module)
        given = [node for spec, node in self.specs if spec.kind is InputKind.USER_INPUT]
        varying = [node for node in given if isinstance(example_of(node), Tensor | torch.SymInt)]
        sources = self.find_sources(list(map(example_of, varying)))
        symbols = {symbol: self.add_symbol(symbol) for symbol in sources}
        self.add_weights(result)
        result.sources, result.inputs = list(sources.values()), [self.add_input(n, varying, symbols) for n in given]

        laid_anew = {node: (str(spec.target or node.name), self.copies[node]) for spec, node in self.specs}
        layouts.require_traced_layouts(self.program.graph_module, laid_anew)
        returned: Any = self.graph.graph_copy(self.program.graph, self.copies)
        outputs: list[fx.Node] = []
        pairs = list(zip(self.program.graph_signature.output_specs, returned, strict=True))
        result.outputs = [self.add_output(one, outputs) for spec, one in pairs if spec.kind is OutputKind.USER_OUTPUT]
        for spec, value in pairs:
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
                self.graph.call_function(_aten.copy_.default, (self.by_name[str(spec.target)], value))
        self.graph.output(tuple(outputs))
        result.graph = _plain(self.program.graph_module, self.graph)
        if unwrapped := unwrap(result.graph):
            if any(one is not None for one in unwrapped.outputs) or any(is_wrapper(example_of(node)) for node in given):
                raise PackageError("a package takes and returns only plain tensors, not those of a subclass")
            result.graph = unwrapped.graph
        examples = (leaf for node in _all_nodes(self.program) for leaf in leaves(example_of(node)))
        result.devices = sorted({one.device for one in examples if isinstance(one, Tensor)}, key=str)
        result.graph.meta[LEAST_SIZES] = {s: -((one.offset - one.least) // one.factor) for s, one in sources.items()}
        return result

    def placeholder(self, example: Any) -> fx.Node:
        node = self.graph.placeholder(f"argument_{len(self.graph.nodes)}")
        node.meta["val"] = example
        return node

    def add_symbol(self, symbol: Any) -> fx.Node:
        shape_env = self.fake_mode.shape_env
        assert shape_env is not None
        return self.placeholder(shape_env.create_symintnode(symbol, hint=int(shape_env.backed_var_to_val[symbol])))

    def add_weights(self, result: Flattened) -> None:
        held = {**self.program.state_dict, **self.program.constants}
        firsts: dict[Any, str] = {}
        for spec, node in self.specs:
            if spec.kind is InputKind.USER_INPUT:
                continue
            name, weight = str(spec.target), held.get(str(spec.target))
            if spec.kind not in _WEIGHTS or not isinstance(weight, Tensor):
                raise PackageError(f"the model holds {name}, which is not a tensor")
            if subclasses.is_wrapper(weight):
                self.add_wrapped_weight(result, name, weight, node)
                continue
            if not (weight.is_cpu or weight.is_cuda) or weight.layout != torch.strided or not aten.has_memory(weight):
                raise PackageError(
                    f"{name} must be a dense tensor on the CPU or CUDA, not {weight.layout} on {weight.device}"
                )
            first = result.names[name] = firsts.setdefault(identity_of(weight, name), name)
            if first == name:
                result.weights[name] = weight
                with self.fake_mode:
                    example = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                self.by_name[name] = self.placeholder(example)
            self.copies[node] = self.by_name[name] = self.by_name[first]

    def add_wrapped_weight(self, result: Flattened, name: str, weight: Tensor, node: fx.Node) -> None:
        """It is stored as its inner tensors, each named by its path."""
        parts = subclasses.parts(weight, name)
        result.weights |= parts
        result.names |= {path: path for path in parts}
        with self.fake_mode:
            example = subclasses.map_parts(lambda part: part.new_empty(part.shape), example_of(node))
        self.copies[node] = self.by_name[name] = self.placeholder(example)

    def add_input(self, node: fx.Node, varying: list[fx.Node], symbols: dict[Any, fx.Node]) -> Any:
        example = example_of(node)
        if isinstance(example, Tensor):
            with self.fake_mode:
                self.copies[node] = self.by_name[node.name] = self.placeholder(torch.empty_like(example))
            return {"tensor": varying.index(node)}
        if isinstance(example, torch.SymInt) and example.node.expr in symbols:
            self.copies[node] = symbols[example.node.expr]
            return {"number": varying.index(node)}
        if not isinstance(example, int | float | str | None):
            raise PackageError(f"input {node.name} is {example!r}, which is no tensor, constant or free integer")
        self.copies[node] = example
        return {"constant": example}

    def add_output(self, value: Any, outputs: list[fx.Node]) -> Any:
        example = example_of(value) if isinstance(value, fx.Node) else value
        if isinstance(example, Tensor):
            outputs.append(self.graph.call_function(_aten.clone.default, (value,)))
            outputs[-1].meta["val"] = example
            return {"tensor": len(outputs) - 1}
        if isinstance(example, SYMBOLIC):
            options: dict[str, Any] = {"dtype": _NUMBERS[type(example)], "device": torch.device("cpu")}
            outputs.append(self.graph.call_function(_aten.scalar_tensor.default, (value,), options))
            with self.fake_mode:
                outputs[-1].meta["val"] = torch.empty((), **options)
            return {"number": len(outputs) - 1}
        if not isinstance(example, int | float | str | None):
            raise PackageError(f"the model returns a {type(example).__name__}, which a package cannot")
        return {"constant": example}

    def find_sources(self, examples: Sequence[Any]) -> dict[Any, SizeSource]:
        sizes = [
            (number, dimension, size.node.expr)
            for number, example in enumerate(examples)
            for dimension, size in (enumerate(example.shape) if isinstance(example, Tensor) else [(-1, example)])
            if isinstance(size, torch.SymInt)
        ]
        sources: dict[Any, SizeSource] = {}
        for number, dimension, size in sorted(sizes, key=lambda one: not one[2].is_Symbol):
            if len(size.free_symbols) == 1 and (symbol := min(size.free_symbols)) not in sources:
                offset, term = size.as_coeff_Add()
                if (factor := term / symbol).is_Integer and factor > 0:
                    limits = self.limits(symbol, size, is_size=dimension >= 0)
                    sources[symbol] = SizeSource(number, dimension, int(factor), int(offset), *limits)
        if unknown := [size for _, _, size in sizes if not size.free_symbols <= sources.keys()]:
            raise PackageError(f"an input has the size {unknown[0]}, and no other says what its parts are")
        return sources

    def limits(self, symbol: Any, size: Any, is_size: bool) -> tuple[int, int]:
        """Torch traces as if no size were below 2, yet runs such sizes. So does a package, where they fit."""
        assert self.fake_mode.shape_env is not None
        known = self.fake_mode.shape_env.var_to_range[symbol]
        declared = self.program.range_constraints.get(symbol, known)
        least, most = max(known.lower, declared.lower), min(known.upper, declared.upper)
        if is_size and least <= 2:
            least = min(self.program.range_constraints.get(size, known).lower, sympy.Integer(1))
            least = max(least, sympy.Integer(self.floors.get(symbol, least)))
        low, high = (int(size.xreplace({symbol: max(min(end, _LARGEST), -_LARGEST)})) for end in (least, most))
        return max(low, 0) if is_size else low, high


def _plain(root: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """The module of a copied graph, with copies of its subgraphs: the user's program must stay as it is."""
    for node in graph.nodes:
        functional_wrappers.unwrap(node)
        if node.target in (_aten.view.default, _aten._unsafe_view.default):
            node.target = _aten.reshape.default  # a weight is stored in row-major order, whatever it had
    module = fx.GraphModule(root, graph)
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            copy = fx.Graph()
            copy.output(copy.graph_copy(child.graph, {}))
            setattr(module, name, _plain(child, copy))
    return module


def examples_of(graph: fx.GraphModule) -> tuple[list[Any], list[Tensor]]:
    """The fake tensors of a flattened graph's arguments, and those of its outputs."""
    outputs: Any = graph.graph.output_node().args[0]
    return list(map(example_of, graph.graph.find_nodes(op="placeholder"))), list(map(example_of, outputs))


def numbers_of(graph: fx.GraphModule) -> SymbolTable:
    return SymbolTable(fake_mode_of(graph).shape_env, graph.meta[LEAST_SIZES])


def _all_nodes(program: ExportedProgram) -> Iterator[fx.Node]:
    return (
        node for one in program.graph_module.modules() if isinstance(one, fx.GraphModule) for node in one.graph.nodes
    )


@contextlib.contextmanager
def collecting_guards(graph: fx.GraphModule) -> Iterator[Callable[[Expansion | SymbolTable], list[Any]]]:
    """Yields what gives, afterwards, every condition on the sizes. A frozen environment would drop the block's own."""
    shape_env, symbols = fake_mode_of(graph).shape_env, graph.meta[LEAST_SIZES]
    assert shape_env is not None
    examples = map(example_of, graph.graph.find_nodes(op="placeholder"))
    in_shapes = {symbol for example in examples if isinstance(example, Tensor) for symbol in symbols_in(example)}

    def only_excludes_small_sizes(condition: Any) -> bool:
        """Torch's own kernels ask whether a size is 0 or 1, to choose strides. It runs those sizes all the same."""
        sizes = {s: ValueRanges(2, int_oo) for s in condition.free_symbols if s in in_shapes}
        is_about_one_size = len(condition.free_symbols) == len(sizes) == 1
        return is_about_one_size and bound_sympy(condition, sizes).lower is sympy.true

    def conditions(so_far: Expansion | SymbolTable) -> list[Any]:
        others = {symbol: shape_env.replace(symbol) for symbol in shape_env.var_to_range if symbol not in symbols}
        found = dict.fromkeys(guard.expr.xreplace(others) for guard in shape_env.guards)
        numbers = SymbolTable(shape_env, symbols)
        numbers.derived = so_far.derived
        known = (one for one in found if one.free_symbols and one.free_symbols <= symbols.keys())
        return [numbers.of_expression(one) for one in known if not only_excludes_small_sizes(one)]

    was_frozen, shape_env.frozen = shape_env.frozen, False
    try:
        yield conditions
    finally:
        shape_env.frozen = was_frozen


class RefusingNone(torch.overrides.TorchFunctionMode):
    """Torch hands None on as an undefined tensor, which an operator may well crash on."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require_tensors(function, args, kwargs or {})
        return function(*args, **kwargs or {})


def require_tensors(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    if isinstance(operator := only_overload(function), aten.Operator) and not aten.is_built_in(operator):
        for parameter, value in zip(operator._schema.arguments, aten.bind(operator, args, keywords), strict=False):
            kind = str(parameter.type)
            in_list = kind == "List[Tensor]" and isinstance(value, list | tuple) and any(one is None for one in value)
            if in_list or (kind == "Tensor" and value is None):
                raise PackageError(
                    f"{operator.name()} takes {kind} for its argument {parameter.name!r}, but is given None"
                )


def require_tensors_in(program: ExportedProgram) -> None:
    for node in _all_nodes(program):
        args, keywords = fx.node.map_arg(
            (node.args, node.kwargs), lambda one: one if one.op != "placeholder" else example_of(one)
        )
        require_tensors(node.target, args, keywords)
