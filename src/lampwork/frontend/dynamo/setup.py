"""How Dynamo is set up for our traces, whole or in pieces, and what is mended in them. None of it outlasts a trace."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch._dynamo import convert_frame, exc, utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental import _config

from lampwork.frontend.aten.repairs import true_bounds
from lampwork.frontend.aten.size_arithmetic import Budget, quick_arithmetic
from lampwork.frontend.dynamo.break_path import BreakPath
from lampwork.frontend.dynamo.dynamic_sizes import SizeHistory
from lampwork.frontend.dynamo.fixes import ones
from lampwork.frontend.dynamo.fixes.autograd import eagers_autograd
from lampwork.frontend.dynamo.fixes.backward_calls import backward_in_the_graph
from lampwork.frontend.dynamo.fixes.checkpoints import eagers_checkpoints
from lampwork.frontend.dynamo.fixes.effects import UNDO, Effects, noting_effects
from lampwork.frontend.dynamo.fixes.hooks import around, state_of
from lampwork.frontend.dynamo.fixes.idle_comparisons import skipping_idle_comparisons
from lampwork.frontend.dynamo.fixes.numpy_calls import numpys_semantics
from lampwork.frontend.dynamo.fixes.operators import guarding_operators
from lampwork.frontend.dynamo.fixes.optimizers import optimizers_as_plain_objects
from lampwork.frontend.dynamo.fixes.reads import guarding_reads
from lampwork.frontend.dynamo.fixes.results import taking_plain_integers
from lampwork.frontend.dynamo.fixes.semantics import pythons_semantics
from lampwork.frontend.dynamo.fixes.sequences import any_lengths
from lampwork.frontend.dynamo.fixes.sets import faithful_sets
from lampwork.frontend.dynamo.fixes.streams import without_streams
from lampwork.frontend.dynamo.fixes.subgraphs import one_record_of_effects
from lampwork.frontend.dynamo.missing_guards import add_missing_guards, guard_storage_offsets
from lampwork.frontend.dynamo.records import Cause, Untraceable, user_line
from lampwork.frontend.dynamo.repeats.blocks import replaying_repeated_blocks
from lampwork.frontend.dynamo.size_checks import NeedsSpecialSizes, checking_sizes, guard_special_sizes
from lampwork.frontend.dynamo.speedups import trimmed
from lampwork.support.errors import LampworkError
from lampwork.support.garbage import collector_paused
from lampwork.support.pytorch.differences import backports, forget_special_methods

GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
_Result = TypeVar("_Result")

_log = logging.getLogger("lampwork.tracing")
shape_config: Any = _config

lock = convert_frame.compile_lock
"""Dynamo traces one frame at a time, whoever asks."""

# A child forked in mid-trace would have the lock held, and torch patched, by a thread that it does not have.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# Dynamo reports many of a program's own errors as graph breaks, with such words in their titles.
_FAULT_OF_THE_PROGRAM = re.compile(
    "exception|error|assert|invalid|undefined|failed to (bind|find)|missing", re.IGNORECASE
)

_OPERATORS_FOR_AN_ALLOWANCE = 500

_SETTINGS = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "allow_unspec_int_on_nn_module": True,  # a counter on a module becomes dynamic, rather than recompile for ever
    "assume_static_by_default": True,  # SizeHistory says what is dynamic
    "specialize_float": False,
    "invalidate_compile_context_weakrefs": True,  # they would block `swap_tensors`
    "recompile_limit": sys.maxsize,  # the limit is ours to keep
    "accumulated_recompile_limit": sys.maxsize,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    "caching_precompile": False,
    "enable_compiler_collectives": False,  # a rank that recompiles alone would wait for the others for ever
}

_SOUND_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `.to(dtype)` changes a parameter but not its module
}


@contextlib.contextmanager
def fixes(*, is_restartable: bool) -> Iterator[None]:
    """All that keeps a trace to eager's answer. `is_restartable` says that the graph is that of a whole call."""
    forget_special_methods()
    with (
        torch._dynamo.config.patch(_SOUND_SETTINGS),
        backports(),
        true_bounds(),
        checking_sizes(),
        guarding_reads(),
        guarding_operators(),
        pythons_semantics(),
        numpys_semantics(),
        faithful_sets(),
        one_record_of_effects(),
        eagers_autograd(),
        eagers_checkpoints(),
        backward_in_the_graph(),
        optimizers_as_plain_objects(),
        noting_effects(is_restartable=is_restartable),
    ):
        yield
    forget_special_methods()  # `torch.compile` traces once more before a backend hears of it


@contextlib.contextmanager
def settings(*, is_restartable: bool) -> Iterator[None]:
    # Without duck shaping, sizes that happen to be equal stay independent.
    with (
        torch._dynamo.config.patch(_SETTINGS),
        shape_config.patch(use_duck_shape=False),
        fixes(is_restartable=is_restartable),
        taking_plain_integers(),
        without_streams(),
        any_lengths(),
        skipping_idle_comparisons(),
    ):
        yield


def attempt(trace: Callable[[], _Result], sizes: SizeHistory, frame: types.CodeType | None = None) -> _Result:
    """Runs a trace of a frame, or of a whole call. It raises `Untraceable`, or whatever the backend raised."""
    with lock, collector_paused(), settings(is_restartable=frame is None), trimmed():
        if frame not in sizes.too_intricate:
            budget = Budget()
            try:
                with sizes.in_force(frame), _within(budget, sizes.budget), replaying_repeated_blocks():
                    result = _with_or_without_ones(trace, sizes)
                _log.debug("the sizes took %d units of work", budget.spent)
                if not budget.is_spent:
                    return result
            except Exception:
                if not budget.is_spent:
                    raise
            sizes.too_intricate.add(frame)
        with (
            sizes.all_static(frame),
            shape_config.patch(backed_size_oblivious=False),
            quick_arithmetic(Budget()),
            replaying_repeated_blocks(),
        ):
            return _with_plain_errors(trace)


@contextlib.contextmanager
def _within(budget: Budget, allowance: int) -> Iterator[None]:
    """The budget grows with the trace, as the time of a static one does. It ends where a backend takes over."""

    def run_node(original: Callable[..., Any], *arguments: Any) -> Any:
        budget.limit += allowance / _OPERATORS_FOR_AN_ALLOWANCE
        return original(*arguments)

    def call_backend(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        budget.limit = math.inf
        return original(*arguments, **keywords)

    budget.limit = allowance
    with (
        quick_arithmetic(budget),
        around(utils, "run_node", run_node),
        around(OutputGraph, "call_user_compiler", call_backend),
    ):
        yield


def _with_or_without_ones(trace: Callable[[], _Result], sizes: SizeHistory) -> _Result:
    if sizes.was_asked:
        # First with sizes of 1 symbolic like any other. Valid programs can fail to trace that way.
        try:
            with shape_config.patch(backed_size_oblivious=True), contextlib.ExitStack() as stack:
                if sizes.expects_ones:
                    stack.enter_context(ones.in_every_operator())
                return _with_plain_errors(trace)
        except Untraceable as failure:
            if not failure.raised:
                raise
            _log.debug("tracing again with sizes of 1 told apart, because %s", failure)
        except (NeedsSpecialSizes, RuntimeError) as failure:
            _log.debug("tracing again with sizes of 1 told apart, because of %r", failure, exc_info=True)
    with shape_config.patch(backed_size_oblivious=False):
        return _with_plain_errors(trace)


def compile_graph(compiler: GraphCompiler, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """What Dynamo's backend does: adds the guards that Dynamo leaves out, and compiles."""
    output = InstructionTranslator.current_tx().output
    add_missing_guards(output)
    guard_storage_offsets(output, graph)
    graph.meta[UNDO] = state_of(output, Effects).undo(graph)
    if shape_config.backed_size_oblivious:
        guard_special_sizes(graph, output.shape_env, state_of(output, Effects).written)
    try:
        with ones.as_if_larger() if ones.is_in_force.get() else contextlib.nullcontext():
            return compiler(graph, example_inputs)
    except IndexError as error:  # the one error that Dynamo passes on as if it were the traced program's
        raise exc.BackendCompilerFailed(compiler, error, None) from None


def guard_failure(guards: Any, variables: dict[str, Any]) -> Cause | None:
    """Why Dynamo's own guards reject these variables, if they do."""
    verdict = guards.check_verbose(variables)
    if verdict.result:
        return None
    reason = "a guard failed: " + "".join(verdict.verbose_code_parts[:1]).partition("  #")[0].strip()
    return Cause(re.sub(r"\b[LG]\['(\w+)'\]", r"\1", reason), user_line(verdict.user_stack))


def uninstall(cleanups: list[Any]) -> None:
    """Takes out of the user's globals what Dynamo put there for its bytecode."""
    while cleanups:
        with contextlib.suppress(KeyError):
            cleanups.pop()()


def summarise(message: str) -> str:
    """The cause in one of Dynamo's messages, without its advice about `torch.compile`."""
    advice = r"\n\s*(?:Hint:|Developer debug context:|from user code:|Caused by:)|(?<!:)\n\n"
    cause = re.split(advice, message.strip())[0]
    return " ".join(re.sub(r"\.?\n\s*Explanation:", ".", cause).split())


def _with_plain_errors(trace: Callable[[], _Result]) -> _Result:
    try:
        return trace()
    except exc.BackendCompilerFailed as failure:
        error = failure.inner_exception
    except (LampworkError, MemoryError):
        raise
    except Exception as failure:
        refused = isinstance(failure, exc.Unsupported | exc.UserError | exc.UncapturedHigherOrderOpError)
        raised = not refused or bool(_FAULT_OF_THE_PROGRAM.search(getattr(failure, "gb_type", None) or ""))
        cause = Cause(summarise(str(failure)) or repr(failure), user_line(getattr(failure, "real_stack", None)))
        path = BreakPath(failure) if isinstance(failure, exc.Unsupported) and not raised else None
        raise Untraceable(cause, raised=raised, path=path) from failure
    raise error  # outside the handler, so that the wrapper is not shown as its context
