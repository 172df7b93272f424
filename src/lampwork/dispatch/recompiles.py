"""When a new graph may be made, and the record of those that were."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from lampwork.dispatch.backends.choice import compile_graph
from lampwork.dispatch.backends.eager import run_in_torch
from lampwork.frontend.dynamo.records import Cause, Undo
from lampwork.runtime.restart import Undoing, falling_back
from lampwork.support import logs, progress
from lampwork.support.counters import counters
from lampwork.support.errors import RecompileError, UnsupportedError, warn_of_performance
from lampwork.support.phases import format_phases, phase
from lampwork.support.pytorch import operator_log

if TYPE_CHECKING:
    from torch import fx

    from lampwork.dispatch.signature import Dynamic
    from lampwork.runtime.executable import Executable
    from lampwork.support.config import Options

_forbidden: ContextVar[bool] = ContextVar("lampwork_no_recompile", default=False)


@contextlib.contextmanager
def no_recompile() -> Iterator[None]:
    """Inside the block, a call that needs a new graph raises `RecompileError`. It is local to a thread or task."""
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


class CompileLog:
    """Supervises the traces of one compiled function, and keeps what `explain` reports of them."""

    def __init__(
        self, options: Options, parameters: Sequence[str] = (), dynamic: Dynamic = None, name: str = ""
    ) -> None:
        self.name = name
        self.executables: list[Executable] = []
        self.recompiles: list[Cause] = []
        self.graph_breaks: list[Cause] = []
        self.notes: list[str] = []
        """Whatever else has made calls slower than they could be."""
        self.cache_misses: list[Cause] = []
        """Why each graph was traced rather than loaded, and why any was not stored."""
        self.seconds: dict[str, float] = {}
        """The time that each phase of compiling has taken."""
        self.eager_code: list[Cause] = []
        self.share: float | None = None
        """Of a call's time, in our kernels."""
        self.watched: set[object] = set()
        """The methods that have been watched for submodules that run eagerly."""
        self.refusal: str | None = None
        """Under `strict`, why the function can no longer be called."""
        self._has_warned = False
        self._options, self._parameters, self._dynamic = options, parameters, dynamic
        self._subject: tuple[str, Cause | None] = "", None
        self.compiled: Executable | None = None
        """The graph of the trace in hand. Dynamo may yet start over, or give up."""
        self.frame_graph: fx.GraphModule | None = None
        """The same as FX, if the trace is of a frame."""

    @contextlib.contextmanager
    def timing(self, first_phase: str) -> Iterator[None]:
        """Times the compiling or loading of a graph."""
        seconds: dict[str, float] = {}
        try:
            with progress.showing(self.name), phase(first_phase, seconds), operator_log.paused():
                yield
        finally:
            self.seconds |= {name: self.seconds.get(name, 0.0) + taken for name, taken in seconds.items()}
            logs.show(logs.TIMINGS, self._options.debug, lambda: f"{self._subject[0]}: {format_phases(seconds)}")

    def admits(self, function: str, graphs: int, failure: Cause | None) -> bool:
        """Whether a function that has this many graphs, none of which applies, may be traced."""
        self._subject, self.compiled = (function, failure), None
        limit = self._options.recompile_limit
        if graphs < limit:
            return True
        self.refuse_if_forbidden()
        message = f"{function} has reached its recompile_limit of {limit} and needs another graph ({failure})"
        if self._options.on_limit == "error":
            raise RecompileError(message)
        if self._options.strict:
            raise UnsupportedError(f"strict=True, but {message}")
        if self.note(f"{function} reached its recompile_limit, and calls that no graph fits run eagerly"):
            advice = "Calls that no graph fits will run eagerly. Pass `dynamic`, or raise `recompile_limit`"
            warn_of_performance(f"{message}. {advice}")
        return False

    def refuse_if_forbidden(self) -> None:
        function, failure = self._subject
        if _forbidden.get():
            reason = failure or "it has not been compiled yet"
            raise RecompileError(f"{function} needs a new graph inside no_recompile() ({reason})")

    def compile_graph(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        from lampwork.dispatch.pieces.compiling import compile_in_pieces
        from lampwork.frontend.dynamo.fixes.effects import UNDO  # these need what only tracing does

        self.refuse_if_forbidden()
        with phase("the backend"):
            compiled = compile_in_pieces(
                graph, example_inputs, self._options.read_again(), compile_graph, self._parameters, self._dynamic
            )
        undo = graph.meta.get(UNDO, Undo(is_possible=False))
        self.compiled = dataclasses.replace(compiled, run=Undoing(compiled.run, *undo))
        return self.compiled.run

    def compile_frame(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Compiles a graph that Dynamo dispatches. It runs in torch if it fails, or gets other tensors than traced."""
        from lampwork.frontend.dynamo.argument_check import ArgumentCheck

        self.frame_graph = graph
        check, in_torch = ArgumentCheck(graph), run_in_torch(graph)
        run = falling_back(self.compile_graph(graph, example_inputs), in_torch)
        return lambda *arguments: (run if check.passes(arguments) else in_torch)(*arguments)

    def traced(self) -> None:
        """Takes into use the graph of the admitted trace, if it has one."""
        executable, self.compiled, self.frame_graph = self.compiled, None, None
        if executable is not None:
            counters.add("traces")
            self.adopt(executable)

    def adopt(self, executable: Executable) -> None:
        self.executables.append(executable)
        if (failure := self._subject[1]) is not None:
            self.recompiles.append(failure)
        counters.add("graphs")
        counters.add("fallback_ops", len(executable.fallback_ops))
        for name in ("pieces", "capturable_pieces", "piece_compilations"):
            counters.add(name, getattr(executable, name))

    def broke(self, cause: Cause) -> None:
        # A break is met again in each frame between it and the top, and the first report says the most.
        if all((known.line or known.reason) != (cause.line or cause.reason) for known in self.graph_breaks):
            self.graph_breaks.append(cause)

    def compiled_statically(self, function: str) -> None:
        self.note(f"{function} has a static graph for each size, since its symbolic sizes grew too intricate to trace")

    def ran_eagerly(self, cause: Cause, lasts: bool = True) -> None:
        """`lasts` says that every later call would do the same."""
        if cause not in self.eager_code:
            self.eager_code.append(cause)
        if self._options.strict:
            refusal = f"strict=True, but {cause.reason} ({cause.line})"
            self.refusal = refusal if lasts else self.refusal
            self.watched.clear()
            raise UnsupportedError(refusal)

    def warn_of_torch(self, how_much: str) -> None:
        self.note(message := f"{how_much} runs in torch")
        if not self._has_warned:
            self._has_warned = True
            warn_of_performance(f"{self.name}: {message}; lampwork.explain says where")

    def note(self, text: str) -> bool:
        """Returns whether it is news."""
        if is_new := text not in self.notes:
            self.notes.append(text)
        return is_new
