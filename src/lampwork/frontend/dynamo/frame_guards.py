"""Gives a frame the guards of an entry in place of Dynamo's own, wherever an entry can express them."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import DynamoFrameType

from lampwork.frontend.dynamo import frame_code, setup
from lampwork.frontend.dynamo.fixes.hooks import around
from lampwork.frontend.dynamo.fixes.reads import take_watch
from lampwork.frontend.dynamo.missing_guards import add_missing_guards
from lampwork.frontend.dynamo.records import Call, Cause, Guards, Path, StoredFrame, inner_code
from lampwork.frontend.dynamo.traces import Trace
from lampwork.support.pytorch.literals import Inexpressible
from lampwork.support.pytorch.patches import patched


class Entries(Protocol):
    """Writes the guards of frames as entries, and keeps frames for later processes."""

    def guards(self, traced: Trace) -> Guards: ...
    def load(self, code: types.CodeType, variables: dict[str, Any], scope: dict[str, Any]) -> StoredFrame | None: ...
    def store(
        self, code: types.CodeType, guards: Any, bytecode: Callable[[], Any], breaks: Sequence[Cause]
    ) -> None: ...


class DynamosGuards:
    """For a trace that no entry can express."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._watch = manager, take_watch(manager)

    def accepts(self, variables: dict[str, Any]) -> bool:
        return self.failure(variables) is None

    def failure(self, variables: dict[str, Any]) -> Cause | None:
        return setup.guard_failure(self._manager, variables)


class Conversion:
    """What Dynamo made of a frame, noted while the trace is still there to be read."""

    def __init__(self, frame: DynamoFrameType, entries: Entries) -> None:
        self._frame, self._entries = frame, entries
        self.guards: Guards | None = None
        self.was_traced = False
        self._bytecode: Any = None

    def bytecode(self) -> Any:
        if isinstance(self._bytecode, Inexpressible):
            raise self._bytecode
        return self._bytecode

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            around(convert_frame.DynamoOutput, "build_guards", self._guard),
            around(convert_frame, "trace_frame", self._trace),
            patched(convert_frame, get_and_maybe_log_recompilation_reasons=lambda *_, **__: []),  # we give our own
        ):
            yield

    def _trace(self, original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self.was_traced, self.guards, self._bytecode = True, None, None
        return original(*args, **keywords)

    def _guard(self, original: Callable[..., Any], result: Any, *args: Any, **keywords: Any) -> Any:
        output, frame = result.tracer_output.output_graph, self._frame
        add_missing_guards(output)  # again, since the backend is not called for an empty graph
        variables = Path("kwargs")
        traced = Trace(
            output,
            Call(None, (), dict(frame.f_locals)),
            frame.f_globals,
            functools.partial(variables.then, "dict_item"),
        )
        own = {frame.f_code, *inner_code(frame.f_code)}  # it is what Dynamo looks the piece up by
        traced.code = [code for code in traced.code if code not in own]
        try:
            self.guards = self._entries.guards(traced)
            self._bytecode = frame_code.to_json(result.bytecode, output)
        except Inexpressible as obstacle:
            self._bytecode = obstacle.with_traceback(None)
        if self.guards is None:
            return original(result, *args, **keywords)
        return types.SimpleNamespace(guard_manager=manager_for(self.guards))


def manager_for(guards: Guards) -> Any:
    manager, reference = GuardManagerWrapper(), weakref.ref(guards)
    manager.root.add_lambda_guard(
        lambda variables: bool((one := reference()) and one.accepts(variables)), ["False"], None
    )
    manager.diff_guard_root = manager.root
    # Before torch 2.13, `torch.compile` shares the cache, and evaluates the text above to say why it recompiles.
    manager.global_scope, manager.closure_vars = {"G": {}}, {}
    return uncounted(manager)


def uncounted(manager: Any) -> Any:
    """Keeps a piece out of the count that `torch.compile` holds to its own `recompile_limit`."""
    manager.id_matched_objs = {"a variable that no frame has": weakref.ref(uncounted)}
    return manager
