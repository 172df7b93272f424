"""The forward and backward calls of a graph, as eager's own autograd makes them.

The graph runs on fake tensors that require gradients, with a recorder listening below autograd, and then autograd runs
backward on them. Views and writes need no rewriting, since the lowering takes them as they are. Whichever storages the
backward calls read without making them are what the forward pass must save.
"""

from __future__ import annotations

import contextlib
import functools
import graphlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from lampwork.frontend.aten import control
from lampwork.frontend.aten.fake_run import FakeRun, as_number, autocast_dtype, example_of, first_line, source_line
from lampwork.frontend.aten.recorder import Recorder, Rules, snapshot
from lampwork.frontend.autodiff.partition import Edge, Subgraph, edge_of, partition, placeholder_for, run_backward
from lampwork.frontend.dynamo.setup import lock
from lampwork.ir.aten_calls import AtenCall, Expansion, Formula, Ref, Unlowerable
from lampwork.ir.nodes import SourceLine, SymbolSource
from lampwork.ir.sizes import Symbol, symbols_of
from lampwork.runtime.gradients import Alias, Endpoint, Route
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves, map_leaves

_NO_DERIVATIVE = re.compile(r"derivative for .* is not implemented|no autograd formula was registered")
_Backward: TypeAlias = tuple[list[Ref], list[AtenCall], list[Ref | None]]
"""The gradients that come in, the calls, and the gradients that go out."""


def needs_gradients(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> bool:
    if not (torch.is_grad_enabled() or graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)):
        return False
    computed = (leaf for node in graph.graph.nodes for leaf in leaves(example_of(node)))
    return any(isinstance(x, Tensor) and x.requires_grad for x in (*example_inputs, *computed))


@dataclass
class Part:
    """One node of autograd's graph. `partition.py` says how they are chosen."""

    roots: list[int]
    inputs: list[Endpoint]
    subgraph: Subgraph
    saved: list[int] = field(default_factory=list)
    """Which of the saved tensors it needs."""


@dataclass
class Differentiated:
    forward: Expansion
    """Its outputs are the graph's, the roots, the saved tensors, and then the sizes that backward needs."""
    routes: list[Route | None]
    roots: int
    """How many tensors the parts give a history to. Those that only pass between parts hold no values."""
    saved: list[Ref]
    parts: list[Part]
    """They are ordered so that each part comes after those that it takes inputs from."""
    rewritten: dict[int, int]
    """For each argument that a write has given a new history, the root that holds that history."""
    backward: Callable[[tuple[int, ...]], Expansion]
    """Takes the roots of one part that have a gradient. Its arguments are the part's saved tensors, the sizes, and
    those gradients."""
    derivable: list[tuple[int, ...]]
    """Choices for `backward` that have been traced, and between them do all that any choice can."""


def differentiate(
    graph: fx.GraphModule, example_inputs: Sequence[Any], rules: Rules, compile_branch: control.Compile
) -> Differentiated:
    return _Differentiator(graph, rules, compile_branch).trace(graph, example_inputs)


class _Differentiator(FakeRun):
    def __init__(self, graph: fx.GraphModule, rules: Rules, compile_branch: control.Compile) -> None:
        super().__init__(graph, rules, compile_branch)
        self.recorder = Recorder(rules, ())
        self.notes: list[tuple[SourceLine | None, torch.dtype | None]] = []
        """The source line and the autocast of each recorded call."""
        self.roots: list[Tensor] = []
        self.edges: list[Edge] = []
        """The autograd edge of each root, which is a tensor that gradients can enter the graph by."""
        self.parts: list[Part] = []
        self.saved: list[Ref] = []
        self.rereadings: list[AtenCall] = []
        """How the backward pass learns the floats that the forward pass read from tensors."""
        self.symbols: list[Symbol] = []
        self.derivable: list[tuple[int, ...]] = []
        self.backward_calls = functools.cache(self._trace_backward)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with (
            lock,
            _without_saved_tensor_hooks(),
            torch.autograd.set_detect_anomaly(False),
            super().faking(),
        ):
            yield

    def trace(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Differentiated:
        with self.faking():
            arguments = [self.argument(*each) for each in enumerate(zip(self.examples, example_inputs, strict=True))]
            histories = {position: arguments[position].grad_fn for position in self.expansion.inputs}
            versions = {position: _version(arguments[position]) for position in self.expansion.inputs}
            with self.recorder:
                outputs = self.run(graph, arguments)
            if any(self.describe(arguments[position]) != ref for position, ref in self.expansion.inputs.items()):
                raise Unlowerable("it changes the shape of an argument in place")
            changed = (
                position for position, history in histories.items() if arguments[position].grad_fn is not history
            )
            rewritten = {position: self.root(arguments[position]) for position in changed}
            routes = [self.route(output, outputs, arguments) for output in outputs]
            ends = {(history, 0): Endpoint("argument", n) for n, history in histories.items() if history is not None}
            self.make_parts(outputs, routes, rewritten, ends)
            results = self.describe([*outputs, *self.roots])
            self.keep_floats()

        forward = self.expansion
        forward.calls, forward.constants = self.take_calls(), self.constants()
        forward.versioned = {position for position, old in versions.items() if _version(arguments[position]) != old}
        forward.detached_outputs = {
            place for place, output in enumerate(outputs) if self.is_detached(output, arguments)
        }
        self.choose_saved()
        forward.outputs = (*results, *self.saved, *(symbol.expr for symbol in self.symbols))
        forward.whole_outputs = set(range(len(forward.outputs)))
        return Differentiated(
            forward, routes, len(self.roots), self.saved, self.parts, rewritten, self.backward, self.derivable
        )

    # ---- forward

    def argument(self, position: int, examples: tuple[Any, Any]) -> Any:
        example, real = examples
        if not isinstance(example, Tensor):
            self.note_argument(position, example, 0)
            return example
        self.note_argument(position, example, self.recorder.storages)
        if (fake := as_number(example)) is None:
            fake = _own_memory(example)
        self.recorder.introduce(fake)
        if not real.requires_grad:
            return fake
        with torch.enable_grad():
            return Alias.apply(fake.requires_grad_())  # type: ignore[no-untyped-call]

    def constant(self, tensor: Tensor, fake: Tensor) -> Tensor:
        self.recorder.constants.setdefault(self.recorder.introduce(fake), tensor)
        return fake

    def call(self, node: fx.Node, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
        match control.name_of(function):
            case "tag_activation_checkpoint":
                result = self.checkpoint(args[0], args[1:])
            case "wrap":
                result = self.run(args[0], args[1:])
            case "invoke_subgraph":
                result = self.run(args[0], args[2:])
            case "autograd_function_apply":
                result = function(*args, **keywords)
            case str(name) if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in leaves(args)):
                raise Unlowerable(f"it needs a gradient through {name}")
            case _:
                result = self.invoke(self.recorder, node, function, args, keywords)
        if any(isinstance(x, Tensor) and x.is_leaf and x.requires_grad and not x._is_view() for x in leaves(result)):
            raise Unlowerable("it makes a tensor that requires gradients")
        self.note(source_line(node))
        return result

    def note(self, origin: SourceLine | None) -> None:
        self.notes += [(origin, autocast_dtype(self.device_type))] * (len(self.recorder.calls) - len(self.notes))

    def checkpoint(self, region: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """The backward pass runs the region again, on the same random numbers."""
        state = self.random_state()
        before = [(x, _version(x)) for x in arguments if isinstance(x, Tensor)]

        @contextlib.contextmanager
        def same_draws() -> Iterator[None]:
            if any(_version(tensor) != version for tensor, version in only_read):
                raise Unlowerable("it writes to an input of a checkpoint")
            now = self.random_state()
            self.recorder.record(torch.set_rng_state, (state,), {}, None)
            try:
                yield
            finally:
                self.recorder.record(torch.set_rng_state, (now,), {}, None)

        # Dynamo makes inputs of buffers too, and `checkpoint` would refuse a region that updates one.
        result = checkpoint(
            lambda: self.run(region, arguments),
            use_reentrant=False,
            preserve_rng_state=False,
            determinism_check="none",
            context_fn=lambda: (contextlib.nullcontext(), _Reusable(same_draws)),
        )
        only_read = [(tensor, version) for tensor, version in before if _version(tensor) == version]
        return result

    def random_state(self) -> Any:
        with _disable_current_modes():
            real = torch.get_rng_state()
            with self.fake_mode:
                fake = torch.empty(real.shape, dtype=real.dtype)
        return self.recorder.record(torch.get_rng_state, (), {}, fake)

    def root(self, tensor: Tensor) -> int:
        if not any(tensor is root for root in self.roots):
            self.roots.append(tensor)
        return next(number for number, root in enumerate(self.roots) if root is tensor)

    def route(self, output: Any, outputs: Sequence[Any], arguments: Sequence[Any]) -> Route | None:
        """A view that shares memory with another result is remade from its base, so that autograd knows of that."""
        if not isinstance(output, Tensor):
            return None
        base = _plain_base(output)
        position = next((n for n, argument in enumerate(arguments) if argument is base), None)
        if position is not None and (output is base or output.grad_fn is not None):
            return Route("argument", position, output is not base)
        if output.grad_fn is None:
            return None
        is_shared = sum(other is base or getattr(other, "_base", None) is base for other in outputs) > 1
        return Route("root", self.root(base if is_shared else output), is_shared and output is not base)

    def make_parts(
        self,
        outputs: Sequence[Any],
        routes: Sequence[Route | None],
        rewritten: dict[int, int],
        ends: dict[Edge, Endpoint],
    ) -> None:
        """A view that is remade from its base gets its history from torch, so the graph stops there too."""
        bases: dict[Endpoint, int | None] = {}
        for place, (output, route) in enumerate(zip(outputs, routes, strict=True)):
            if route and route.is_view:
                link = ends.setdefault(edge_of(output), Endpoint("output", place))
                bases[link] = route.number if route.source == "root" else rewritten.get(route.number)
        self.edges = [edge_of(root) for root in self.roots]
        subgraphs = partition(self.edges, ends)
        between = [edge for subgraph in subgraphs for edge in subgraph.entries if edge not in self.edges]
        with self.recorder:
            self.roots += [placeholder_for(edge, self.roots[0].device) for edge in between]
        self.edges += between

        numbers = {edge: number for number, edge in enumerate(self.edges)}
        links = {edge: Endpoint("root", number) for edge, number in numbers.items()} | ends
        parts = [
            Part([numbers[edge] for edge in one.entries], [links[edge] for edge in one.exits], one) for one in subgraphs
        ]
        homes = {root: place for place, part in enumerate(parts) for root in part.roots}
        bases |= {Endpoint("root", root): root for root in homes}
        needs = {
            place: [homes[base] for link in part.inputs if (base := bases.get(link)) is not None]
            for place, part in enumerate(parts)
        }
        self.parts = [parts[place] for place in graphlib.TopologicalSorter(needs).static_order()]

    def is_detached(self, output: Any, arguments: Sequence[Any]) -> bool:
        if not isinstance(output, Tensor) or output.requires_grad:
            return False
        base = output if output._base is None else output._base
        is_first = base is self.recorder.first_tensor[self.recorder.storage(output)]
        return not (is_first or any(base is argument for argument in arguments))

    def keep_floats(self) -> None:
        """Each goes into a tensor of its own, since the one that it came from may be written before it is needed."""
        numbers = leaves([call.result for call in self.recorder.calls])
        for number in (number for number in numbers if isinstance(number, torch.SymFloat | torch.SymBool)):
            kept = torch.empty((), dtype=torch.float64, device="cpu")
            self.recorder.record(aten.find("scalar_tensor"), (number,), {"dtype": kept.dtype}, kept)
            self.rereadings.append(
                AtenCall(aten.find("_local_scalar_dense"), (self.describe(kept),), {}, self.convert(number))
            )

    def describe(self, tree: Any) -> Any:
        return map_leaves(self.convert, self.recorder.describe(tree))

    def take_calls(self) -> list[AtenCall]:
        self.note(None)
        recorded = zip(self.recorder.calls, self.notes, strict=True)
        calls = [call.with_leaves(self.convert, *note) for call, note in recorded]
        self.recorder.calls, self.notes = [], []
        return calls

    def constants(self) -> dict[Ref, Tensor]:
        return {self.convert(snapshot(tensor, storage)): tensor for storage, tensor in self.recorder.constants.items()}

    # ---- backward

    def choose_saved(self) -> None:
        """Traces backward now, while guards can still be added. An output may lack a derivative and never be asked."""
        made = set(range(self.recorder.storages)) - self.recorder.constants.keys()
        reads = [self.read_by(part) & made for part in self.parts]
        places = {storage: place for place, storage in enumerate(sorted(set().union(*reads)))}
        self.saved = [self.convert(self.recorder.first_seen[storage]) for storage in places]
        for part, read in zip(self.parts, reads, strict=True):
            part.saved = sorted(places[storage] for storage in read)
        sizes = [size for call in self.expansion.calls for size in call.sizes]
        self.symbols = sorted(symbols_of(*sizes) | self.expansion.symbols.keys())

    def read_by(self, part: Part) -> set[int]:
        traces = self.trace_if_derivable(tuple(part.roots))
        traces = traces or [trace for root in part.roots for trace in self.trace_if_derivable((root,))]
        used = [([(call.arguments, call.keywords) for call in calls], grads) for _, calls, grads in traces]
        return {ref.storage for ref in leaves(used) if isinstance(ref, Ref)}

    def part_of(self, root: int) -> Part:
        return next(part for part in self.parts if root in part.roots)

    def trace_if_derivable(self, present: tuple[int, ...]) -> list[_Backward]:
        try:
            trace = self.backward_calls(present)
        except (RuntimeError, AssertionError) as error:
            if _NO_DERIVATIVE.search(str(error)):
                return []  # it is raised again, should this gradient ever be wanted
            raise Unlowerable(f"its backward pass could not be traced: {first_line(error)}") from error
        self.derivable.append(present)
        return [trace]

    def _trace_backward(self, present: tuple[int, ...]) -> _Backward:
        self.recorder.calls, self.notes = [], []
        with (
            self.faking(),
            torch.autocast(self.device_type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            tangents = [torch.empty_like(self.roots[number]) for number in present]
            for tangent in tangents:
                self.recorder.introduce(tangent)
            with self.recorder:
                incoming = {self.edges[number]: tangent for number, tangent in zip(present, tangents, strict=True)}
                grads = run_backward(self.part_of(present[0]).subgraph, incoming)
            described = self.describe(tangents), self.take_calls(), self.describe(list(grads))
        if any(isinstance(part, Formula) for call in described[1] for part in leaves((call.arguments, call.keywords))):
            described[1][:0] = self.rereadings
        return described

    def backward(self, present: tuple[int, ...]) -> Expansion:
        tangents, calls, grads = self.backward_calls(present)
        saved = [self.saved[place] for place in self.part_of(present[0]).saved]
        first_tangent = len(saved) + len(self.symbols)
        return Expansion(
            first_tangent + len(tangents),
            inputs=dict(enumerate(saved)) | dict(enumerate(tangents, first_tangent)),
            constants=self.constants(),
            symbols={symbol: SymbolSource(n, "value") for n, symbol in enumerate(self.symbols, len(saved))},
            derived=self.numbers.derived,
            calls=calls,
            outputs=tuple(grads),
            whole_outputs=set(range(len(grads))),
        )


class _Reusable(contextlib.ExitStack):
    """`checkpoint` enters one context for every backward pass, and a generator's can be entered only once."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Any:
        return self.enter_context(self._make())


def _plain_base(tensor: Tensor) -> Tensor:
    """What `as_strided` can remake a view from, history and all, or else the tensor itself."""
    base = tensor._base
    if base is None or base.dtype != tensor.dtype or _get_creation_meta(tensor) == CreationMeta.IN_CUSTOM_FUNCTION:
        return tensor
    is_expanded = any(statically_known_true(step == 0) for step in base.stride())
    return tensor if is_expanded else base  # autograd would share a gradient out among the repeats


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks, such as those of a checkpoint around the call, must not be handed fake tensors."""
    with contextlib.ExitStack() as stack:
        while hooks := aten.saved_tensor_hooks():
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _own_memory(example: Tensor) -> Tensor:
    """Arguments may share a storage while they are traced, but each is memory of its own to the program."""
    end = example.storage_offset() + sum(
        size * stride for size, stride in zip(example.shape, example.stride(), strict=True)
    )
    memory = torch.empty(end + 1, dtype=example.dtype, device=example.device)
    return aten.window(
        memory,
        example.dtype,
        example.shape,
        example.stride(),
        example.storage_offset(),
        example.is_conj(),
        example.is_neg(),
    ).detach()
