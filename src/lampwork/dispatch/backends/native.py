"""Lampwork's own backends: takes a graph through the stages, and wraps the programs to behave as eager does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import fx

from lampwork.compiler import Lowered, Traced, trace
from lampwork.dispatch.backends.weights import add_scalings, describe_weights
from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import lift_held_tensors
from lampwork.frontend.aten.unwrapping import unwrap
from lampwork.frontend.autodiff import stored_graphs
from lampwork.frontend.autodiff.tape import Differentiated, Tape
from lampwork.frontend.autodiff.tracing import differentiate, needs_autograd
from lampwork.ir.aten_calls import Expansion, Unlowerable
from lampwork.ir.nodes import WeightFormat
from lampwork.lowering.table import TABLE
from lampwork.runtime import wrappers
from lampwork.runtime.executable import UNGUARDED, Executable, Run
from lampwork.runtime.gradients import Backward, Builder, Differentiable, GraphRequest, Junction, StoredGraph
from lampwork.schedule.passes.freezing import Freezing
from lampwork.schedule.weight_formats import Choice
from lampwork.support import logs
from lampwork.support.config import Options
from lampwork.support.counters import counters
from lampwork.support.errors import UnsupportedError, warn_of_performance
from lampwork.support.phases import phase
from lampwork.support.pytorch import subclasses
from lampwork.support.pytorch.literals import Inexpressible
from lampwork.targets.base import Built, Target
from lampwork.targets.cpu.target import CpuTarget

_NOT_FROZEN = "a graph needs gradients, so its weights are neither frozen nor quantized; call it under torch.no_grad()"
_TRACED_DIFFERENTLY = (
    "this derivative was not in the cache, and an operator has changed since the graph was; compile with cache=False"
)


class NativeBackend:
    """Compiles a graph, and those inside it: branches, loop bodies and the backward pass."""

    def __init__(
        self, options: Options, finish: Callable[[Lowered], Run] | None = None, target: Target | None = None
    ) -> None:
        """`finish` takes each graph through the remaining stages. By default it builds a program, for this CPU."""
        self.options, self.finish, self.target = options, finish or self.build, target or CpuTarget(options)
        self.built: list[Built] = []
        self.fallback_ops: list[str] = []
        self.custom_ops: list[str] = []
        self.library_ops: list[str] = []
        self.is_faithful = False
        self.weight_formats: dict[int, WeightFormat] = {}
        """Of the graph that was built last."""
        self.weights: tuple[tuple[str, str | None, str], ...] = ()

    def for_graph(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Executable:
        """It raises `Unlowerable` for a graph that must be cut."""
        with phase("lowering"):
            lifted, held = lift_held_tensors(graph)
            inputs = [*example_inputs, *held]
            if unwrapped := unwrap(lifted):
                if not all(one is None or subclasses.can_wrap_like(one) for one in unwrapped.outputs):
                    raise Unlowerable("it returns a tensor subclass whose sizes vary")
                lifted = unwrapped.graph
                inputs = [attrgetter(path)(inputs[n]) if path else inputs[n] for n, path in unwrapped.arguments]
            trains = needs_autograd(lifted, inputs)
            run = self.for_training(lifted, inputs) if trains else self.for_inference(lifted)
        run = wrappers.Unwrapping(run, unwrapped.arguments, unwrapped.outputs) if unwrapped else run
        run = wrappers.holding(run, held, graph.forward) if held else run
        return Executable(
            run,
            kernels=sum(one.kernels for one in self.built),
            fallback_ops=tuple(self.fallback_ops),
            custom_ops=tuple(self.custom_ops),
            library_ops=tuple(self.library_ops),
            source="\n".join(one.source for one in self.built if one.source),
            arena_bytes=sum(one.arena_bytes for one in self.built),
            is_faithful=self.is_faithful,
            listings=tuple(one.listing for one in self.built),
            weights=self.weights,
        )

    def for_inference(self, graph: fx.GraphModule) -> Run:
        expansion = trace(graph, self.for_branch).expansion
        placeholders = graph.graph.find_nodes(op="placeholder")
        weights = {n: node.meta.get(examples.CHOICE) for n, node in enumerate(placeholders) if examples.is_weight(node)}
        run, written = self.compile(expansion, weights)
        if self.options.quantize or self.weight_formats:
            self.weights = describe_weights(placeholders, self.weight_formats)
        self.is_faithful = expansion.is_faithful
        return _from_outside(run, graph, expansion, written)

    def for_branch(self, graph: fx.GraphModule) -> Run:
        return self.compile_unguarded(trace(graph, self.for_branch).expansion)

    def for_training(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Run:
        if self.options.is_frozen:
            warn_of_performance(_NOT_FROZEN)
        traced = differentiate(graph, example_inputs, TABLE, self.for_branch)
        forward, written = self.compile(traced.forward)
        run: Run = (joined := self.join(traced, forward, written, graph.forward))
        tape, backward = traced.tape, joined.backward
        for present in tape.derivable:
            if self.options.cache:
                backward.built[present] = self.compile_unguarded(self.backward_of(tape, present))
            else:  # when it is first needed is too late to find that it cannot be built
                self.require_native(Traced(self.backward_of(tape, present)).lower(self.target))
        if tape.parts and self.options.cache:
            try:
                name = "native" if isinstance(self.target, CpuTarget) else "triton"
                backward.graph = stored_graphs.store(graph, example_inputs, traced.forward, name)
            except Inexpressible as reason:
                run = wrappers.Unstorable(run, str(reason))
        return _from_outside(run, graph, traced.forward, written)

    def join(self, traced: Differentiated, forward: Run, written: set[int], eager: Run | None = None) -> Differentiable:
        tape, inputs = traced.tape, traced.forward.inputs
        places = {ref: place for place, ref in enumerate(tape.saved)}
        rewritten = {inputs[position].storage for position in traced.rewritten}
        return Differentiable(
            forward,
            Backward(build=functools.partial(self.build_backward, tape)),
            traced.routes,
            len(tape.roots),
            [Junction(part.roots, part.inputs, [places[ref] for ref in part.saved]) for part in tape.parts],
            traced.rewritten,
            [ref.storage in rewritten for ref in tape.saved],
            list(inputs),
            frozenset(written),
            eager,
        )

    def backward_of(self, tape: Tape, present: tuple[int, ...]) -> Expansion:
        # On a GPU, calls of the host would hold up the launches.
        return tape.backward(present, is_lean=isinstance(self.target, CpuTarget))

    def build_backward(self, tape: Tape, key: tuple[int, ...] | GraphRequest) -> Run:
        known = len(self.fallback_ops)
        if isinstance(key, GraphRequest):
            traced = tape.differentiated(key)
            run: Run = self.join(traced, self.compile_unguarded(traced.forward), set())
        else:
            run = self.compile_unguarded(self.backward_of(tape, key))
        counters.add("fallback_ops", len(self.fallback_ops) - known)
        return run

    def retrace(self, graph: fx.GraphModule, example_inputs: Sequence[Any], stored: StoredGraph) -> Builder:
        traced = differentiate(graph, example_inputs, TABLE, self.for_branch)
        if stored_graphs.fingerprint(traced.forward) != stored.fingerprint:
            raise UnsupportedError(_TRACED_DIFFERENTLY)
        return functools.partial(self.build_backward, traced.tape)

    def compile_unguarded(self, expansion: Expansion) -> Run:
        return wrappers.Conforming.of(self.compile(expansion)[0], expansion, expansion.inputs, ())

    def compile(self, expansion: Expansion, weights: Mapping[int, Choice | None] | None = None) -> tuple[Run, set[int]]:
        """Also returns the positions of the arguments that are written to.

        `weights` has the positions of those that may be frozen, with anything that is settled about quantizing each.
        """
        freezing = None
        if weights is not None and self.options.is_frozen:
            choices = {position: choice for position, choice in weights.items() if choice}
            scalings = add_scalings(expansion, choices)
            made_by_tracing = expansion.all_inputs.keys() - expansion.inputs.keys()
            freezing = Freezing(frozenset({*weights, *made_by_tracing}), self.options.quantize, choices, scalings)
        lowered = Traced(expansion).lower(self.target, freezing)
        self.require_native(lowered)
        lists = {"built-in": self.fallback_ops, "custom": self.custom_ops, "library": self.library_ops}
        for one in lowered.fallbacks:
            lists[one.kind].append(one.operator)
        for_overlap = wrappers.Deferred(lambda: self.finish(Traced(expansion).lower(self.target, inputs_overlap=True)))
        run = wrappers.guarded(self.finish(lowered), expansion, lowered.written, for_overlap)
        if lowered.written & expansion.aliased:  # now, since it cannot be built once it has been stored
            for_overlap.get()
        return run, lowered.written

    def build(self, lowered: Lowered) -> Run:
        with phase("passes"):
            scheduled = lowered.schedule(self.target)
        logs.show(logs.IR, self.options.debug, scheduled.__str__)
        self.built.append(scheduled.build())
        if not lowered.graph.inputs_overlap:
            self.weight_formats = scheduled.schedule.graph.weight_formats
        return self.built[-1].program

    def require_native(self, lowered: Lowered) -> None:
        for name, origin, kind in lowered.fallbacks if self.options.strict else ():
            is_custom = kind == "custom"
            if not (kind == "library" or (is_custom and name.partition(".")[0] in self.options.split_ops)):
                where, remedy = f" ({origin})" * bool(origin), "; name it in split_ops to allow that" * is_custom
                raise UnsupportedError(f"strict=True, but {name} would run in torch{where}{remedy}")


def _from_outside(run: Run, graph: fx.GraphModule, expansion: Expansion, written: set[int]) -> Run:
    placeholders = graph.graph.find_nodes(op="placeholder")
    unguarded = {position for position, node in enumerate(placeholders) if node.meta.get(UNGUARDED)}
    return wrappers.LeavingGradMode.of(wrappers.Conforming.of(run, expansion, unguarded, written), expansion)
