"""Runs a call that breaks the graph under Dynamo's frame hook, which compiles it in pieces."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import fx
from torch._dynamo import config, convert_frame, eval_frame, utils
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import (
    ConvertFrameReturn,
    DynamoFrameType,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)

from lampwork.frontend.dynamo import frame_code, setup
from lampwork.frontend.dynamo.break_path import BreakPath
from lampwork.frontend.dynamo.dynamic_sizes import SizeHistory
from lampwork.frontend.dynamo.fixes.substitutes import SUBSTITUTES
from lampwork.frontend.dynamo.frame_guards import Conversion, DynamosGuards, Entries, manager_for, uncounted
from lampwork.frontend.dynamo.records import Call, Cause, Guards, StoredFrame, Untraceable, is_fixed, user_line
from lampwork.support.phases import phase
from lampwork.support.pytorch.differences import OWN_FRAME_CACHE


class Supervisor(Protocol):
    """Decides what may be compiled, compiles it, and hears what came of it."""

    def admits(self, function: str, graphs: int, failure: Cause | None) -> bool: ...
    def compile_frame(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]: ...
    def timing(self, first_phase: str) -> AbstractContextManager[None]: ...
    def traced(self) -> None: ...
    def broke(self, cause: Cause) -> None: ...
    def compiled_statically(self, function: str) -> None: ...


class FrameCompiler:
    """Has a region of Dynamo's cache to itself, and empties it when it is deleted."""

    def __init__(self, supervisor: Supervisor, sizes: SizeHistory, entries: Entries) -> None:
        self._supervisor, self._sizes, self._entries = supervisor, sizes, entries
        self._pieces: defaultdict[types.CodeType, list[Guards]] = defaultdict(list)
        """Dynamo's cache refers to these weakly, or it would keep the user's classes alive for ever."""
        self.path: BreakPath | None = None
        """That of the call in hand, if it was first traced whole."""
        self._installed: list[GuardedCode] = []
        self._given_up: dict[types.CodeType, ConvertFrameReturn] = {}
        weakref.finalize(self, _evict, self._installed).atexit = False

        # Dynamo's cache belongs to code objects that outlive us, and keeps the backend.
        weak = weakref.proxy(supervisor)

        def backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            return setup.compile_graph(weak.compile_frame, graph, example_inputs)

        self._torchdynamo_orig_backend = backend
        self._convert = convert_frame.ConvertFrameAssert(backend, one_graph=False)
        context = eval_frame._optimize_catch_errors(self, Hooks(), **OWN_FRAME_CACHE)  # type: ignore[arg-type]
        context.callback.__class__ = _FrameHook  # type: ignore[assignment]
        eval_frame.cached_backends.pop(id(backend), None)
        self.run: Callable[[Call], Any] = context(_enter)

    def __call__(self, frame: DynamoFrameType, *arguments: Any, skip: int = 0) -> ConvertFrameReturn:
        """Dynamo calls this, under its lock, for a frame that its cache has nothing for."""
        code = frame.f_code
        if code is _enter.__code__ or code in SUBSTITUTES or (code.co_flags & inspect.CO_GENERATOR and is_fixed(code)):
            return ConvertFrameReturn()
        if code in self._given_up:
            return self._given_up[code]
        earlier = self._pieces.get(code, [])
        failures = [piece.failure(dict(frame.f_locals)) for piece in earlier]
        if None in failures:  # another thread compiled it while this one waited
            return _eagerly_this_time()
        failure = failures[-1] if failures else None
        if failure and not failure.line:  # Dynamo has none for an argument, so it is where the piece starts
            failure = dataclasses.replace(failure, line=f"{code.co_filename}:{code.co_firstlineno}")
        if not self._supervisor.admits(code.co_name, len(earlier), failure):
            return self._give_up(code, FrameAction.RUN_ONLY, FrameAction.RUN_ONLY)

        with self._supervisor.timing("the cache"):
            if stored := self._entries.load(code, dict(frame.f_locals), frame.f_globals):
                return self._install(frame, stored)
            with phase("tracing"):
                return self._trace(frame, functools.partial(self._convert, frame, *arguments, skip=skip + 1))

    def _trace(self, frame: DynamoFrameType, convert: Callable[[], ConvertFrameReturn]) -> ConvertFrameReturn:
        code, conversion = frame.f_code, Conversion(frame, self._entries)
        causes, torchs_breaks = [], len(utils.graph_break_reasons)
        try:
            with conversion.watching(), self.path.known() if self.path else contextlib.nullcontext():
                result = setup.attempt(convert, self._sizes, code)
        except Untraceable as failure:
            if failure.raised:
                return _eagerly_this_time()
            causes, result = [failure.cause], self._give_up(code, FrameAction.SKIP, FrameAction.DEFAULT)
        finally:
            breaks = utils.graph_break_reasons[torchs_breaks:]
            del utils.graph_break_reasons[torchs_breaks:]

        causes = causes or [Cause(setup.summarise(one.reason), user_line(one.user_stack)) for one in breaks]
        if (guarded := result.guarded_code) is not None:
            self._entries.store(code, conversion.guards, conversion.bytecode, causes)
            self._pieces[code].append(conversion.guards or DynamosGuards(guarded.guard_manager))
            self._installed.append(guarded)
            self._supervisor.traced()
        elif conversion.was_traced:
            self._entries.store(code, None, lambda: None, causes)
        if code in self._sizes.too_intricate:
            self._supervisor.compiled_statically(code.co_name)
        for cause in causes:
            self._supervisor.broke(cause)
        return result

    def _install(self, frame: DynamoFrameType, stored: StoredFrame) -> ConvertFrameReturn:
        for cause in stored.breaks:
            self._supervisor.broke(cause)
        if stored.bytecode is None:
            return self._give_up(frame.f_code, FrameAction.SKIP, FrameAction.DEFAULT)
        code = frame_code.install(stored.bytecode, frame.f_globals, stored.graph)
        guarded = GuardedCode(code, manager_for(stored.guards), convert_frame.get_compile_id({}))
        self._pieces[frame.f_code].append(stored.guards)
        self._installed.append(guarded)
        return wrap_guarded_code(guarded)

    def _give_up(self, code: types.CodeType, frame: FrameAction, callees: FrameAction) -> ConvertFrameReturn:
        """Traces this code no more. Dynamo remembers that only where it would not apply it to other functions too."""
        verdict = ConvertFrameReturn(FrameExecStrategy(frame, callees), apply_to_code=bool(OWN_FRAME_CACHE))
        return self._given_up.setdefault(code, verdict)


class _FrameHook(convert_frame.CatchErrorsWrapper):
    def __call__(self, *arguments: Any) -> ConvertFrameReturn:
        """Inside `DistributedDataParallel`, Dynamo would put a compiler of its own in place of ours."""
        with config.patch(optimize_ddp=False):
            return super().__call__(*arguments)


def _enter(call: Call) -> Any:
    return call.target(*call.args, **call.kwargs)


def _eagerly_this_time() -> ConvertFrameReturn:
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


def _evict(pieces: list[GuardedCode]) -> None:
    for piece in pieces:
        state, entry = piece.guard_manager.extra_state, piece.guard_manager.cache_entry
        if state is not None and entry is not None:
            state.invalidate(entry, uncounted(DeletedGuardManagerWrapper("its function was deleted")))
        setup.uninstall(utils.CleanupManager.instance.get(piece.code, []))
