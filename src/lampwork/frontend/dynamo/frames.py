"""Runs a call that breaks the graph under Dynamo's frame hook, which compiles it in pieces."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import fx
from torch._dynamo import config, convert_frame, eval_frame, utils
from torch._dynamo.guards import DeletedGuardManagerWrapper, GuardManagerWrapper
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
from lampwork.frontend.dynamo.dynamic_sizes import SizeHistory
from lampwork.frontend.dynamo.fixes.hooks import around
from lampwork.frontend.dynamo.fixes.reads import take_watch
from lampwork.frontend.dynamo.fixes.substitutes import SUBSTITUTES
from lampwork.frontend.dynamo.missing_guards import add_missing_guards
from lampwork.frontend.dynamo.records import Call, Cause, Guards, Path, StoredFrame, Untraceable, is_fixed, user_line
from lampwork.frontend.dynamo.traces import Trace
from lampwork.support.phases import phase
from lampwork.support.pytorch.differences import OWN_FRAME_CACHE
from lampwork.support.pytorch.literals import Inexpressible


class Supervisor(Protocol):
    """Decides what may be compiled, compiles it, and hears what came of it."""

    def admits(self, function: str, graphs: int, failure: Cause | None) -> bool: ...
    def compile_frame(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]: ...
    def timing(self, first_phase: str) -> AbstractContextManager[None]: ...
    def traced(self) -> None: ...
    def broke(self, cause: Cause) -> None: ...
    def compiled_statically(self, function: str) -> None: ...


class Entries(Protocol):
    """Writes the guards of frames as entries, and keeps frames for later processes."""

    def guards(self, traced: Trace) -> Guards: ...
    def load(self, code: types.CodeType, variables: dict[str, Any], scope: dict[str, Any]) -> StoredFrame | None: ...
    def store(
        self, code: types.CodeType, guards: Any, bytecode: Callable[[], Any], breaks: Sequence[Cause]
    ) -> None: ...


class _Piece(NamedTuple):
    guarded: GuardedCode
    failure: Callable[[dict[str, Any]], Cause | None]
    held: object
    """What its guards refer to weakly. From Dynamo's cache, it would keep the user's classes alive for ever."""


class _Conversion:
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
        own = set(_with_inner_code(frame.f_code))  # it is what Dynamo looks the piece up by
        traced.code = [code for code in traced.code if code not in own]
        try:
            self.guards = self._entries.guards(traced)
            self._bytecode = frame_code.to_json(result.bytecode, output)
        except Inexpressible as obstacle:
            self._bytecode = obstacle.with_traceback(None)
        if self.guards is None:
            return original(result, *args, **keywords)
        return types.SimpleNamespace(guard_manager=_manager(self.guards))


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner_code(constant)


def _manager(guards: Guards) -> Any:
    manager, reference = GuardManagerWrapper(), weakref.ref(guards)
    manager.root.add_lambda_guard(
        lambda variables: bool((one := reference()) and one.accepts(variables)), ["an entry"], None
    )
    manager.diff_guard_root = manager.root
    return manager


class FrameCompiler:
    """Has a region of Dynamo's cache to itself, and empties it when it is deleted."""

    def __init__(self, supervisor: Supervisor, sizes: SizeHistory, entries: Entries) -> None:
        self._supervisor, self._sizes, self._entries = supervisor, sizes, entries
        self._pieces: defaultdict[types.CodeType, list[_Piece]] = defaultdict(list)
        self._given_up: dict[types.CodeType, ConvertFrameReturn] = {}
        weakref.finalize(self, _evict, self._pieces).atexit = False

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
        code, torchs_breaks, conversion = (
            frame.f_code,
            len(utils.graph_break_reasons),
            _Conversion(frame, self._entries),
        )
        causes = []
        try:
            with conversion.watching():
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
            if guards := conversion.guards:
                self._pieces[code].append(_Piece(guarded, guards.failure, guards))
            else:
                dynamos = functools.partial(setup.guard_failure, guarded.guard_manager)
                self._pieces[code].append(_Piece(guarded, dynamos, take_watch(guarded.guard_manager)))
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
        guarded = GuardedCode(code, _manager(stored.guards), convert_frame.get_compile_id({}))
        self._pieces[frame.f_code].append(_Piece(guarded, stored.guards.failure, stored.guards))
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


def _evict(pieces: dict[types.CodeType, list[_Piece]]) -> None:
    for piece in (piece.guarded for several in pieces.values() for piece in several):
        state, entry = piece.guard_manager.extra_state, piece.guard_manager.cache_entry
        if state is not None and entry is not None:
            state.invalidate(entry, DeletedGuardManagerWrapper("its function was deleted"))
        setup.uninstall(utils.CleanupManager.instance.get(piece.code, []))
