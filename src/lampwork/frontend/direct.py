"""Captures a function by running its Python once on fake tensors, and noting each call that it makes into torch.

There are no guards and no graph breaks, so this suits only code that we call ourselves and check afterwards, as a
generator does. In return a repeated layer costs a lookup for each call, and neither Dynamo nor `torch.export` runs.
"""

from __future__ import annotations

import contextlib
import itertools
import linecache
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.export._trace import _ignore_backend_decomps
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from lampwork.frontend.aten.fake_run import LEAST_SIZES, PLAIN_CONSTANTS, symbolic_kernels
from lampwork.frontend.aten.recorder import require_plain
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.frontend.aten.symbolic_tracing import symbolic_tracing
from lampwork.frontend.export.flattening import Flattened, SizeSource, identity_of
from lampwork.ir.aten_calls import Unlowerable
from lampwork.support.pytorch.patches import patched
from lampwork.support.trees import leaves

_QUESTIONS = {
    "__get__",
    "__len__",
    "dim",
    "size",
    "numel",
    "is_floating_point",
    "is_complex",
    "element_size",
    "data_ptr",
}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_TORCH = torch.__path__[0]


class Varying(NamedTuple):
    """A size that differs from call to call. The compiler makes its choices for the usual one."""

    usual: int
    least: int
    most: int


class Input(NamedTuple):
    shape: tuple[int | str, ...]
    """A string names a size that varies."""
    dtype: torch.dtype = torch.int64


@dataclass
class Capture:
    flat: Flattened
    symbols: dict[str, Any]
    inputs: Mapping[str, Input]
    shape_env: ShapeEnv

    def run(self, inputs: Sequence[Tensor], weights: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Runs the graph in torch, with some of its weights replaced."""
        shapes = (zip(one.shape, x.shape, strict=True) for one, x in zip(self.inputs.values(), inputs, strict=True))
        sizes = {self.symbols[name]: sympy.Integer(n) for shape in shapes for name, n in shape if isinstance(name, str)}
        numbers: dict[Any, Any] = {}

        def resolve(part: Any) -> Any:
            if not isinstance(part, SYMBOLIC):
                return values[part] if isinstance(part, fx.Node) else part
            if (expression := part.node.expr) not in numbers:
                numbers[expression] = part.node.pytype(expression.xreplace(sizes))
            return numbers[expression]

        graph, held = self.flat.graph.graph, (weights.get(name, one) for name, one in self.flat.weights.items())
        arguments = *[None] * len(self.symbols), *held, *inputs
        values = dict(zip((node for node in graph.nodes if node.op == "placeholder"), arguments, strict=True))
        for node in graph.nodes:
            args, keywords = fx.node.map_aggregate((node.args, node.kwargs), resolve)
            if node.op == "call_function":
                values[node] = node.target(*args, **keywords)
        return args[0]  # type: ignore[no-any-return]

    def exceptions(self, samples: Mapping[str, Sequence[int]]) -> Iterator[tuple[dict[str, int], str]]:
        """Those combinations of sizes at which the Python would have gone another way, each with its condition."""
        names = {symbol: name for name, symbol in self.symbols.items()}
        for condition in dict.fromkeys(guard.expr for guard in self.shape_env.guards):
            symbols = sorted(condition.free_symbols & names.keys(), key=str)
            in_words = condition.xreplace({symbol: sympy.Symbol(names[symbol]) for symbol in symbols})
            for values in itertools.product(*(samples[names[symbol]] for symbol in symbols)):
                if condition.xreplace(dict(zip(symbols, map(sympy.Integer, values), strict=True))) is sympy.false:
                    yield dict(zip(map(names.__getitem__, symbols), values, strict=True)), str(in_words)


def capture(
    function: Callable[..., Sequence[Tensor]],
    inputs: Mapping[str, Input],
    sizes: Mapping[str, Varying],
    names: Mapping[int, str],
) -> Capture:
    """The function takes its inputs by name. Each real tensor that it uses is a weight, which `names` has by id."""
    tracer = _Tracer(names)
    with _tracing():
        fakes = {name: tracer.add_input(number, one, sizes) for number, (name, one) in enumerate(inputs.items())}
        with tracer:
            results = [result.clone() for result in function(**fakes)]
    return Capture(tracer.finish(results), tracer.symbols, inputs, tracer.shape_env)


def untraced() -> contextlib.AbstractContextManager[Any]:
    """Inside a capture, lets torch compute on real tensors."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with (
        symbolic_tracing(),
        symbolic_kernels(),
        torch.no_grad(),
        _ignore_backend_decomps(),  # or a convolution would leave a guard on its batch, to choose among torch's kernels
        patched(torch.compiler, _is_compiling_flag=True),  # libraries then avoid reading their tensors' values
    ):
        yield


class _Traced(NamedTuple):
    node: fx.Node
    fake: Tensor
    kind: int
    """Equal for tensors of one type and layout."""
    given: Tensor
    """What the function holds, which keeps its id."""


class _Operand(NamedTuple):
    number: int


class _New(NamedTuple):
    pattern: Tensor
    kind: int


class _Tracer(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self.names, self.graph, self.shape_env = names, fx.Graph(), ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self.shape_env)
        self.flat = Flattened(_LazyGraphModule(torch.nn.Module(), fx.Graph()))
        self.symbols: dict[str, Any] = {}
        self._sizes: dict[str, Any] = {}
        self._traced: dict[int, _Traced] = {}
        self._weights: dict[Hashable, _Traced] = {}
        self._kinds: dict[Hashable, int] = {}
        self._results: dict[Hashable, Any] = {}
        self._inputs: list[fx.Node] = []

    # ---- arguments: the symbols, then the weights, then the inputs

    def add_input(self, number: int, given: Input, sizes: Mapping[str, Varying]) -> Tensor:
        for dimension, name in enumerate(given.shape):
            if isinstance(name, str) and name not in self._sizes:
                usual, least, most = sizes[name]
                self.symbols[name] = self.shape_env.create_symbol(usual, ConstantSource(name), DimDynamic.DYNAMIC)
                self._sizes[name] = self.shape_env.create_symintnode(self.symbols[name], hint=usual)
                self.flat.sources.append(SizeSource(number, dimension, 1, 0, least, most))
                self._placeholder(self._sizes[name])
        with self.fake_mode:
            fake = torch.empty([self._sizes.get(size, size) for size in given.shape], dtype=given.dtype)  # type: ignore[arg-type]
        self._inputs.append(node := self.graph.placeholder(f"input_{number}"))
        node.meta["val"] = self._like(fake)
        self.flat.inputs.append({"tensor": number})
        return self._note(node, fake, self._kind_of(fake))

    def _placeholder(self, example: Any) -> fx.Node:
        with self.graph.inserting_before(self._inputs[0]) if self._inputs else contextlib.nullcontext():
            node = self.graph.placeholder("argument")
        node.meta["val"] = example
        return node

    def _find(self, tensor: Tensor) -> _Traced:
        if id(tensor) in self._traced:
            return self._traced[id(tensor)]
        if isinstance(tensor, FakeTensor):
            raise Unlowerable("a tensor came from outside the graph")
        require_plain(tensor)
        if not tensor.is_cpu:
            raise Unlowerable(f"it has a tensor on {tensor.device}")
        name = self.names.get(id(tensor), f"tensor {len(self.flat.weights)}")
        if (identity := identity_of(tensor, name)) not in self._weights:
            with self.fake_mode:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._weights[identity] = _Traced(self._placeholder(self._like(fake)), fake, self._kind_of(fake), tensor)
            self.flat.weights[name], self.flat.names[name] = tensor, name
        return self._traced.setdefault(id(tensor), self._weights[identity]._replace(given=tensor))

    def finish(self, results: Sequence[Tensor]) -> Flattened:
        for result in results:
            self._find(result).node.meta["val"] = result
        self.graph.output(tuple(self._find(result).node for result in results))
        self.flat.outputs = [{"tensor": number} for number in range(len(results))]
        self.flat.graph, self.flat.devices = _LazyGraphModule(torch.nn.Module(), self.graph), [torch.device("cpu")]
        least = (source.least for source in self.flat.sources)
        self.flat.graph.meta[LEAST_SIZES] = dict(zip(self.symbols.values(), least, strict=True))
        return self.flat

    # ---- calls

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), kwargs or {}
        is_question = name in _QUESTIONS or (name in _READS and not isinstance(args[0], FakeTensor))
        if is_question and not isinstance(answer := function(*args, **keywords), Tensor):
            return answer
        operands: list[_Traced] = []
        key = (
            function,
            self._describe(args, operands),
            tuple(keywords),
            self._describe(list(keywords.values()), operands),
        )
        if (result := self._results.get(key)) is None:
            result, is_repeatable = self._run(function, args, keywords, operands)
            if is_repeatable:
                self._results[key] = result
        if not (any(isinstance(one, _New | _Operand) for one in _items(result)) or (result is None and operands)):
            return result  # a size, a flag or the like
        arguments = fx.node.map_aggregate(
            (args, keywords), lambda x: self._find(x).node if isinstance(x, Tensor) else x
        )
        node = self.graph.create_node("call_function", function, name="call")
        node.args, node.kwargs = arguments  # symbolic sizes stay as they are, since no code is written from the graph
        node.meta["stack_trace"] = _calling_line()
        if isinstance(result, _New | _Operand | None):
            return self._realise(result, operands, lambda: node)
        parts = (
            self._realise(one, operands, lambda n=n: self.graph.call_function(operator.getitem, (node, n)))  # type: ignore[misc]
            for n, one in enumerate(result)
        )
        return type(result)(list(parts))

    def _describe(self, part: Any, operands: list[_Traced]) -> object:
        if isinstance(part, Tensor):
            traced = self._find(part)
            first = next((n for n, one in enumerate(operands) if one.node is traced.node), len(operands))
            operands.append(traced)
            return object() if getattr(traced.fake, "constant", None) is not None else (Tensor, first, traced.kind)
        if isinstance(part, tuple | list | slice):
            items = (part.start, part.stop, part.step) if isinstance(part, slice) else part
            return type(part), *(self._describe(item, operands) for item in items)
        if isinstance(part, SYMBOLIC):
            return type(part), part.node.expr
        return (type(part), part) if isinstance(part, (float, *PLAIN_CONSTANTS)) else object()

    def _run(self, function: Any, args: Any, keywords: Any, operands: list[_Traced]) -> tuple[Any, bool]:
        """Also says whether a later call with like operands may skip this."""
        args, keywords = fx.node.map_aggregate(
            (args, keywords), lambda x: self._find(x).fake if isinstance(x, Tensor) else x
        )
        with self.fake_mode:
            result = function(*args, **keywords)
        if any(isinstance(one, (Tensor, *SYMBOLIC)) and free_unbacked_symbols(one) for one in leaves(result)):
            raise Unlowerable(f"it reads a number from a tensor, or takes a size from one, at {_calling_line()}")
        is_repeatable = bool(operands) or isinstance(result, Tensor)

        def describe(one: Any) -> Any:
            nonlocal is_repeatable
            if not isinstance(one, Tensor):
                return one
            number, kind = (
                next((n for n, operand in enumerate(operands) if operand.fake is one), None),
                self._kind_of(one),
            )
            is_repeatable &= getattr(one, "constant", None) is None and (
                number is None or operands[number].kind == kind
            )
            if number is None:
                return _New(one, kind)
            self._traced[id(operands[number].given)] = operands[number]._replace(kind=kind)  # as after `unsqueeze_`
            return _Operand(number)

        has_tensors = isinstance(result, tuple | list) and any(isinstance(one, Tensor) for one in result)
        return type(result)(list(map(describe, result))) if has_tensors else describe(result), is_repeatable

    def _realise(self, part: Any, operands: list[_Traced], make_node: Callable[[], fx.Node]) -> Any:
        if isinstance(part, _Operand):
            return operands[part.number].given
        return self._note(make_node(), self._like(part.pattern), part.kind) if isinstance(part, _New) else part

    def _like(self, pattern: Any) -> Tensor:
        """Another object with the same metadata, made without a dispatch."""
        if pattern.constant is not None:
            return pattern  # type: ignore[no-any-return]
        with in_kernel_invocation_manager(self.fake_mode):
            return FakeTensor(self.fake_mode, pattern, pattern.fake_device)

    def _note(self, node: fx.Node, fake: Tensor, kind: int) -> Tensor:
        self._traced[id(fake)] = _Traced(node, fake, kind, fake)
        return fake

    def _kind_of(self, fake: Tensor) -> int:
        sizes = (
            n.node.expr if isinstance(n, SYMBOLIC) else n for n in (*fake.shape, *fake.stride(), fake.storage_offset())
        )
        return self._kinds.setdefault((fake.dtype, *sizes), len(self._kinds))


def _items(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) and not isinstance(result, _New | _Operand) else (result,)


def _calling_line() -> str:
    """As a stack trace has it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, __file__)):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f'File "{file}", line {line}, in {frame.f_code.co_name}\n{linecache.getline(file, line).strip()}'
