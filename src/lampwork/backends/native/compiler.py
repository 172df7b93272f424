"""The pipeline, from top to bottom."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from lampwork import logs
from lampwork.backends.base import UNGUARDED, Executable, Run
from lampwork.backends.eager import run_in_torch
from lampwork.backends.native import calls
from lampwork.backends.native.anatomy import dissect
from lampwork.backends.native.draws import quicken_draws
from lampwork.backends.native.gradients import Differentiable
from lampwork.backends.native.program import Program
from lampwork.backends.native.script import write_script
from lampwork.codegen import program as c_program
from lampwork.codegen.targets import choose_target
from lampwork.compat import aten, examples
from lampwork.compat.aten_calls import Expansion, Unlowerable
from lampwork.compat.aten_expansion import expand
from lampwork.compat.aten_walk import lift_held_tensors
from lampwork.compat.autograd import differentiate, needs_gradients
from lampwork.errors import PerformanceWarning, UnsupportedError
from lampwork.ir.printer import format_graph
from lampwork.ops.lowering import Lowered, lower
from lampwork.ops.table import TABLE
from lampwork.passes.freezing import Freezing
from lampwork.passes.pipeline import optimise
from lampwork.phases import phase
from lampwork.runtime.library import Library
from lampwork.stats import counters

if TYPE_CHECKING:
    from lampwork.config import Options

_log = logging.getLogger("lampwork.native")
_NOT_FROZEN = "a graph needs gradients, so its weights are neither frozen nor quantized; call it under torch.no_grad()"


def warm_up(options: Options) -> None:
    """Starts to build what every program needs, so that it is ready when tracing ends."""
    c_program.prepare(choose_target(options.cpu_target), options)


def compile_native(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    return Compiler(options).for_graph(graph, example_inputs)


class Compiler:
    """Compiles a graph, and those inside it: branches, loop bodies and the backward pass."""

    optimise = staticmethod(optimise)

    def __init__(self, options: Options) -> None:
        self.options, self.target = options, choose_target(options.cpu_target)
        self.kernels = self.arena_bytes = 0
        self.fallback_ops: list[str] = []
        self.sources: list[str] = []
        self.anatomies: list[bytes] = []
        self.is_faithful = False

    def for_graph(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Executable:
        try:
            with phase("lowering"):
                lifted, held = lift_held_tensors(graph)
                inputs = [*example_inputs, *held]
                trains = needs_gradients(lifted, inputs)
                run = self.for_training(lifted, inputs) if trains else self.for_inference(lifted)
            run = calls.holding(run, held, graph.forward) if held else run
        except Unlowerable as reason:
            run = self.leave_to_torch(graph, reason)
        facts = self.kernels, tuple(self.fallback_ops), "\n".join(self.sources), self.arena_bytes, self.is_faithful
        return Executable(run, *facts, anatomies=tuple(self.anatomies))

    def for_inference(self, graph: fx.GraphModule) -> Run:
        expansion = expand(graph, TABLE, self.for_branch)
        placeholders = graph.graph.find_nodes(op="placeholder")
        run, written = self.compile(expansion, [n for n, node in enumerate(placeholders) if examples.is_weight(node)])
        self.is_faithful = expansion.is_faithful
        return _from_outside(run, graph, expansion, written)

    def for_branch(self, graph: fx.GraphModule) -> Run:
        return self.compile_unguarded(expand(graph, TABLE, self.for_branch))

    def for_training(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Run:
        if self.options.is_frozen:
            warnings.warn(_NOT_FROZEN, PerformanceWarning, stacklevel=1)
        traced = differentiate(graph, example_inputs, TABLE, self.for_branch)

        @functools.cache
        def backward(present: tuple[int, ...]) -> Run:
            known = len(self.fallback_ops)
            run = self.compile_unguarded(traced.backward(present))
            counters.add("fallback_ops", len(self.fallback_ops) - known)
            return run

        for present in traced.derivable:  # it is built when first needed, which is too late to find that it cannot be
            self.require_native(lower(traced.backward(present)))
        forward, written = self.compile(traced.forward)
        run = Differentiable(traced, forward, backward, written, graph.forward)
        return _from_outside(run, graph, traced.forward, written)

    def compile_unguarded(self, expansion: Expansion) -> Run:
        return calls.Conforming.of(self.compile(expansion)[0], expansion, expansion.inputs, ())

    def compile(self, expansion: Expansion, weights: Collection[int] | None = None) -> tuple[Run, set[int]]:
        """Also returns the positions of the arguments that are written to. `weights` are those that may be frozen."""
        freezing = None
        if weights is not None and self.options.is_frozen:
            made_by_tracing = expansion.all_inputs.keys() - expansion.inputs.keys()
            freezing = Freezing(frozenset({*weights, *made_by_tracing}), self.options.quantize)
        lowered = lower(expansion)
        self.require_native(lowered)
        self.fallback_ops += [name for name, _ in lowered.fallbacks]
        for_overlap = calls.Spare(lambda: self.build(lower(expansion, inputs_overlap=True)))
        run = calls.guarded(self.build(lowered, freezing), expansion, lowered.written, for_overlap)
        if lowered.written & expansion.aliased:  # now, since it cannot be built once it has been stored
            for_overlap.get()
        return run, lowered.written

    def build(self, lowered: Lowered, freezing: Freezing | None = None) -> Run:
        quicken_draws(lowered.graph, self.target, self.options)
        with phase("passes"):
            plan = self.optimise(lowered.graph, freezing)
        logs.show(logs.IR, self.options.debug, lambda: format_graph(plan.graph))
        self.kernels += len(plan.launches)
        self.arena_bytes += plan.arena_bytes
        with phase("writing C"):
            script, source = write_script(plan), c_program.write_program(plan, self.target)
            self.anatomies.append(dissect(plan, script.workload, source.kernels).pack())
        if not plan.stages:
            return Program(script, None)
        logs.show(logs.C, self.options.debug, lambda: source.text)
        self.sources.append(source.text)
        with phase("the C compiler"):
            return Program(script, Library(c_program.build(source, self.target, self.options), aten.parallel_entry()))

    def leave_to_torch(self, graph: fx.GraphModule, reason: Unlowerable) -> Run:
        self.refuse_if_strict(f"a whole graph would run in torch, because {reason}")
        _log.info("a graph runs in torch, because %s", reason)
        targets = [node.target for node in graph.graph.nodes if node.op.startswith("call_")]
        self.fallback_ops += [getattr(target, "__name__", str(target)) for target in targets]
        return run_in_torch(graph)

    def require_native(self, lowered: Lowered) -> None:
        for name, origin in lowered.fallbacks:
            self.refuse_if_strict(f"{name} would run in torch" + (f" ({origin})" if origin else ""))

    def refuse_if_strict(self, what: str) -> None:
        if self.options.strict:
            raise UnsupportedError(f"strict=True, but {what}")


def _from_outside(run: Run, graph: fx.GraphModule, expansion: Expansion, written: set[int]) -> Run:
    placeholders = graph.graph.find_nodes(op="placeholder")
    unguarded = {position for position, node in enumerate(placeholders) if node.meta.get(UNGUARDED)}
    return calls.LeavingGradMode.of(calls.Conforming.of(run, expansion, unguarded, written), expansion)
