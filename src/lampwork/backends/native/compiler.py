"""The pipeline, from top to bottom."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from lampwork.backends.base import Executable
from lampwork.backends.native.calls import guarded
from lampwork.backends.native.program import Program
from lampwork.codegen import program as c_program
from lampwork.codegen.targets import choose_target
from lampwork.compat import aten, autograd
from lampwork.compat.aten_calls import Expansion, Unlowerable
from lampwork.compat.aten_expansion import expand
from lampwork.errors import UnsupportedError
from lampwork.ir.nodes import SourceLine
from lampwork.ir.printer import format_graph
from lampwork.ops.lowering import Lowered, lower
from lampwork.ops.table import TABLE
from lampwork.passes.pipeline import optimise
from lampwork.runtime.library import Library
from lampwork.stats import counters

if TYPE_CHECKING:
    from lampwork.config import Options

_log = logging.getLogger("lampwork.native")


def warm_up(options: Options) -> None:
    """Starts to build what every program needs, so that it is ready when tracing ends."""
    c_program.prepare(choose_target(options.cpu_target), options)


def compile_native(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    if autograd.needs_gradients(graph):
        return _in_torch(graph, "it needs gradients", options)
    return _compile(graph, options)


def _compile(graph: fx.GraphModule, options: Options) -> Executable:
    try:
        expansion = expand(graph, TABLE, lambda branch: _compile(branch, options).run)
        lowered = lower(expansion)
    except Unlowerable as reason:
        return _in_torch(graph, str(reason), options)
    _account_for(lowered.fallbacks, options)
    executable = _build(lowered, options)
    overlapping = functools.partial(_build_for_overlap, expansion, options)
    run = guarded(executable.run, expansion, lowered, overlapping)
    return Executable(run, executable.kernels, executable.fallback_ops, executable.source, executable.arena_bytes)


def _build(lowered: Lowered, options: Options) -> Executable:
    target = choose_target(options.cpu_target)
    plan = optimise(lowered.graph)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("IR:\n%s", format_graph(lowered.graph))
    source = c_program.write_program(plan, target)
    library = Library(c_program.build(source, target, options), aten.parallel_entry()) if plan.stages else None
    fallback_ops = tuple(name for name, _ in lowered.fallbacks)
    return Executable(Program(plan, library), len(plan.launches), fallback_ops, source.text, plan.arena_bytes)


def _build_for_overlap(expansion: Expansion, options: Options) -> Callable[..., Sequence[Any]]:
    return _build(lower(expansion, inputs_overlap=True), options).run


def _account_for(fallbacks: Sequence[tuple[str, SourceLine | None]], options: Options) -> None:
    if fallbacks and options.strict:
        name, origin = fallbacks[0]
        where = f" ({origin.file}:{origin.line}: {origin.text})" if origin else ""
        raise UnsupportedError(f"strict=True, but {name} would run in torch{where}")
    counters.add("fallback_ops", len(fallbacks))


def _in_torch(graph: fx.GraphModule, reason: str, options: Options) -> Executable:
    if options.strict:
        raise UnsupportedError(f"strict=True, but a whole graph would run in torch, because {reason}")
    _log.info("a graph runs in torch, because %s", reason)
    calls = [node.target for node in graph.graph.nodes if node.op.startswith("call_")]
    counters.add("fallback_ops", len(calls))
    return Executable(graph.forward, fallback_ops=tuple(getattr(call, "__name__", str(call)) for call in calls))
