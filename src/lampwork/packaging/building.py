"""Takes an exported graph as far as its plans, which do not depend on the CPU target."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lampwork.compiler import Lowered, trace
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.frontend.export import flattening
from lampwork.frontend.export.flattening import Flattened, SizeSource
from lampwork.ir.aten_calls import AtenCall, Expansion, Formula
from lampwork.ir.indexing import span
from lampwork.ir.sizes import Symbol, estimate
from lampwork.packaging.quantized_weights import QuantizedWeights
from lampwork.packaging.tables import is_plain_relation
from lampwork.packaging.tracing import weight_name
from lampwork.runtime import script, wrappers
from lampwork.runtime.executable import Run
from lampwork.runtime.gpu.program import GpuProgram
from lampwork.runtime.program import Program
from lampwork.support.config import Options
from lampwork.support.pytorch import aten
from lampwork.targets.base import Target
from lampwork.targets.cpu.target import CpuTarget
from lampwork.targets.planning import Plan, make_plan
from lampwork.targets.script_writer import write_script

_ASSERT = aten.find("_assert_scalar")


@dataclass
class Planned:
    expansion: Expansion
    run: Run
    plans: list[Plan]
    """The graph's plan, and then those of its branches and loops."""
    programs: list[Program | GpuProgram]
    """One for each plan. Those for the CPU have no libraries."""
    needs_torch: bool
    symbols: dict[Symbol, SizeSource]
    relations: list[Formula]
    written: set[int]
    constants: dict[str, Tensor]
    """What tracing made, where only the package's weights can hold it."""
    fallback_ops: list[str]
    quantized: QuantizedWeights
    unread: set[str]
    """The weights that the program makes no use of."""
    state: set[str]
    """Those that it writes to."""


def plan_function(
    flat: Flattened, target: Target, options: Options, state: Collection[str], scalings: dict[Tensor, str]
) -> Planned:
    """A program for a GPU is built at once, since it is for one kind of device. It has no plans.

    `state` names weights that other functions write to. `scalings` gains those of this function's quantized weights.
    """
    plans: list[Plan] = []
    programs: list[Any] = []

    def plan(lowered: Lowered) -> Run:
        plans.insert(0, make_plan(lowered.schedule(target).schedule))  # the whole graph is finished last
        programs.insert(0, Program(write_script(plans[0]), None))
        return programs[0]  # type: ignore[no-any-return]

    positions = dict(enumerate(flat.weights, len(flat.sources)))
    settled = options.recipe.choices if options.recipe else {}
    choices = {n: settled.get(weight_name(name)) for n, name in positions.items() if weight_name(name) not in state}
    quantized = QuantizedWeights(flat, choices, scalings)
    target.frozen_passes = *target.frozen_passes, quantized.store_bytes
    is_for_cpu = isinstance(target, CpuTarget)
    planner = NativeBackend(options, plan if is_for_cpu else None, target)
    with torch.no_grad(), flattening.collecting_guards(flat.graph) as conditions:
        expansion = trace(flat.graph, planner.for_branch).expansion
    symbols = {symbol: flat.sources[source.position] for symbol, source in expansion.symbols.items()}
    relations = []
    for condition in conditions(expansion):
        if is_plain_relation(condition, symbols):
            relations.append(condition)
        else:
            message = "the inputs' sizes break a condition that the model was exported under"
            expansion.calls.insert(0, AtenCall(_ASSERT, (condition, message), {}, None))

    run, written = planner.compile(expansion, choices)
    flat.require_unshared(written)
    changed = {weight_name(name) for position, name in positions.items() if position in written}
    programs += (one.program for one in reversed(planner.built))
    needs_torch = not is_for_cpu or any(isinstance(action, script.TorchCall) for action in programs[0].script.actions)
    given = range(len(symbols) + len(flat.weights), expansion.arguments)
    constants = {
        f"constant {number}": tensor.as_strided((estimate(span(ref.shape, ref.strides)),), (1,))
        for number, (ref, tensor) in enumerate({}.items() if needs_torch else expansion.constants.items())
    }
    run = wrappers.Conforming.of(run, expansion, given, written)
    unread = {name for position, name in positions.items() if position not in programs[0].script.inputs}
    found = needs_torch, symbols, relations, written, constants, planner.fallback_ops, quantized, unread, changed
    return Planned(expansion, run, plans, programs, *found)
