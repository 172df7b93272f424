"""Takes an exported graph as far as its plans, which do not depend on the CPU target."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lampwork.backends.base import Run
from lampwork.backends.native import calls, script
from lampwork.backends.native.compiler import Compiler
from lampwork.backends.native.program import Program
from lampwork.backends.native.script import Script, write_script
from lampwork.compat import aten, exported
from lampwork.compat.aten_calls import Call, Expansion, Formula
from lampwork.compat.aten_expansion import expand
from lampwork.compat.exported import Flattened, SizeSource
from lampwork.config import Options
from lampwork.ir.indexing import span
from lampwork.ir.sizes import Symbol, estimate
from lampwork.ops.lowering import Lowered
from lampwork.ops.table import TABLE
from lampwork.packaging.tables import is_plain_relation
from lampwork.passes.freezing import Freezing
from lampwork.passes.pipeline import optimise
from lampwork.passes.planning import Plan
from lampwork.runtime.library import Library

_ASSERT = aten.find("_assert_scalar")


@dataclass
class Built:
    expansion: Expansion
    run: Run
    plans: list[Plan]
    """The graph's first, and then those of its branches and loops. Scripts and libraries are in the same order."""
    scripts: list[Script]
    libraries: list[Library]
    needs_torch: bool
    symbols: dict[Symbol, SizeSource]
    relations: list[Formula]
    written: set[int]
    constants: dict[str, Tensor]
    """What tracing made, where only the package's weights can hold it."""
    fallback_ops: list[str]


class _Unbuilt(Library):
    """Holds the place of a library in a program that is written and never run."""

    def __init__(self) -> None:
        self.run = lambda *_: 0


class _Planner(Compiler):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.programs: list[tuple[Plan, Script, Library]] = []

    def build(self, lowered: Lowered, freezing: Freezing | None = None) -> Run:
        plan = optimise(lowered.graph, freezing)
        self.programs.insert(0, (plan, write_script(plan), _Unbuilt()))  # the whole graph is built last
        return Program(*self.programs[0][1:])


def build(flat: Flattened, options: Options) -> Built:
    planner = _Planner(options)
    with torch.no_grad(), exported.collecting_guards(flat.graph) as conditions:
        expansion = expand(flat.graph, TABLE, planner.for_branch)
    symbols = {symbol: flat.sources[source.position] for symbol, source in expansion.symbols.items()}
    relations = []
    for condition in conditions(expansion):
        if is_plain_relation(condition, symbols):
            relations.append(condition)
        else:
            message = "the inputs' sizes break a condition that the model was exported under"
            expansion.calls.insert(0, Call(_ASSERT, (condition, message), {}, None))

    run, written = planner.compile(expansion, range(len(symbols), len(symbols) + len(flat.weights)))
    flat.require_unshared(written)
    plans, scripts, libraries = map(list, zip(*planner.programs, strict=True))
    needs_torch = any(isinstance(action, script.Call) for action in scripts[0].actions)
    given = range(len(symbols) + len(flat.weights), expansion.arguments)
    constants = {
        f"constant {number}": tensor.as_strided((estimate(span(ref.shape, ref.strides)),), (1,))
        for number, (ref, tensor) in enumerate({}.items() if needs_torch else expansion.constants.items())
    }
    run = calls.Conforming.of(run, expansion, given, written)
    return Built(
        expansion,
        run,
        plans,
        scripts,
        libraries,
        needs_torch,
        symbols,
        relations,
        written,
        constants,
        planner.fallback_ops,
    )
