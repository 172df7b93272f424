"""One compiled function: runs an entry that applies to the call, and on a miss makes one."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from lampwork.dispatch import generation, survey
from lampwork.dispatch.archive import Archive, Definition
from lampwork.dispatch.backends.choice import warm_up
from lampwork.dispatch.eager_methods import unwatched
from lampwork.dispatch.entries.guard_failures import nearest_failure
from lampwork.dispatch.entries.interpreter import MISS, extension
from lampwork.dispatch.entries.linker import LinkedEntry, Mismatch, link
from lampwork.dispatch.entries.writing import write_entry
from lampwork.dispatch.frames import FrameEntries, KnownBreak
from lampwork.dispatch.profiles.keeper import ProfileKeeper, forget_profiles
from lampwork.dispatch.recompiles import CompileLog
from lampwork.dispatch.signature import Signature
from lampwork.frontend.dynamo.records import Call, Cause, Untraceable
from lampwork.frontend.dynamo.source_names import SourceNames, count_wrappers
from lampwork.runtime.executable import NeedsTracing
from lampwork.runtime.restart import GraphFailed
from lampwork.support.config import PRIVATE, Options, resolve
from lampwork.support.errors import FakeKernelError, UnsupportedError, warn_of_performance
from lampwork.support.garbage import collector_paused
from lampwork.support.phases import phase
from lampwork.support.pytorch import operator_log
from lampwork.support.pytorch.literals import Inexpressible
from lampwork.support.pytorch.state import observer, opaque_to_dynamo

if TYPE_CHECKING:
    from lampwork.dispatch.entries.entry import Entry
    from lampwork.frontend.dynamo.dynamic_sizes import SizeHistory
    from lampwork.frontend.dynamo.frames import FrameCompiler
    from lampwork.frontend.dynamo.whole_call import HeldCall, TracedCall

DISPATCHER = "_lampwork_dispatcher"
"""The attribute by which whatever `compile` returns knows its dispatcher."""

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def reset() -> None:
    """Forgets every graph and every size that was seen, as a new process would. What is stored stays."""
    forget_profiles()
    for dispatcher in list(_dispatchers):
        dispatcher.forget()


def _renew_locks() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.state.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


@dataclasses.dataclass(frozen=True)
class Request:
    """How something is to be compiled."""

    fullgraph: bool
    dynamic: Any
    options: Options

    def __reduce__(self) -> tuple[Any, ...]:
        # What was left at its default, such as the cache's folder, is for the loading process to choose.
        defaults, given = vars(Options()), vars(self.options)
        chosen = {
            name: given[name]
            for name in given.keys() - {"keywords", "recipe", *PRIVATE}
            if given[name] != defaults[name]
        }
        return _load_request, (self.fullgraph, self.dynamic, chosen, self.options.recipe)


def _load_request(fullgraph: bool, dynamic: Any, chosen: dict[str, Any], recipe: Any) -> Request:
    return Request(fullgraph, dynamic, dataclasses.replace(resolve(**chosen), recipe=recipe))


@dataclasses.dataclass
class DispatchState:
    """What a compiled function has learnt from its calls. A call takes the first of these that applies to it."""

    log: CompileLog
    profile: ProfileKeeper
    entries: tuple[LinkedEntry, ...] = ()
    held: tuple[HeldCall, ...] = ()
    """Whole graphs that no entry can express."""
    pieces: FrameCompiler | None = None
    """Takes every other call, once a call has broken the graph."""
    exhausted: bool = False
    """Every other call runs eagerly."""
    sizes: SizeHistory | None = None
    may_load: bool = True
    """False once a graph that was loaded has proved unable to take a call."""
    surveys: int = 0
    """How many of the next calls are to be surveyed: the first for what runs in torch, and the second for its time."""
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    """Held while a graph is loaded or traced."""

    def discard(self, linked: LinkedEntry) -> None:
        self.entries, self.may_load = tuple(one for one in self.entries if one is not linked), False


class Dispatcher:
    """Holds no module: what is called comes with each call, so weights can be freed and copies share their graphs."""

    varying: tuple[str, ...] = ()
    """Sources that are dynamic from the start, beside those that the options name."""

    def __init__(self, function: Callable[..., Any], name: str, request: Request) -> None:
        """`function` is where the user's code starts. Its parameters name the arguments of a call."""
        self.name, self.request, self.options = name, request, request.options
        self.definition = Definition.of(function)
        self.signature = Signature.of(function)
        self.dynamic = self.signature.parse_dynamic(request.dynamic)
        self.source_names = SourceNames(self.definition.code, self.signature.positional, count_wrappers(function))
        self.scope = _globals_of(function)
        self.checks_dims = True
        self.parts: dict[type, Dispatcher] = {}
        """Those of the submodules that a library calls by themselves, by class."""
        self.steps = generation.Steps(function) if generation.can_generate(function) else None
        self.asked = ""
        """More `dynamic_sources`, for every call."""
        self.forget()
        _dispatchers.add(self)

    def forget(self) -> None:
        log = CompileLog(self.options, self.signature.positional, self.dynamic, self.name)
        profile = ProfileKeeper(self.name, self.source_names, self.options, self.varying, static=self.dynamic is False)
        self.state = DispatchState(log, profile, exhausted=not self.options.enabled)

    @opaque_to_dynamo
    def dispatch(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():  # something around this call is being compiled, and takes it in
            return target(*args, **kwargs)
        if self.steps and (cache := generation.cache_of(kwargs)) is not None:
            model = getattr(target, "__self__", target)
            result = self._run(target, args, self.steps.even_out(model, kwargs, cache))
            self.steps.learn(model, cache)
            return result
        return self._run(target, args, kwargs)

    @opaque_to_dynamo
    def _run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_fresh: bool = False) -> Any:
        """`is_fresh` says that a graph has just been traced for this very call."""
        state = self.state
        if state.surveys:
            return self._survey(state, Call(target, args, kwargs), is_fresh)
        for linked in state.entries:
            try:
                if (result := linked.interpreter.run(target, args, kwargs)) is not MISS:
                    return result
            except NeedsTracing:
                state.discard(linked)
            except GraphFailed as failure:
                error = failure.error
                if not isinstance(error, FakeKernelError) or is_fresh:
                    break
                state.discard(linked)  # what the fake kernel reads may have changed
        else:
            with unwatched():
                return self._miss(state, Call(target, args, kwargs))
        return self._restart(state, Call(target, args, kwargs), error)

    def _survey(self, state: DispatchState, call: Call, is_fresh: bool) -> Any:
        log, due = state.log, state.surveys
        if log.refusal:
            raise UnsupportedError(log.refusal)
        is_native = self.options.backend in ("auto", "native") and not torch.cuda.is_initialized()
        uses_torch = state.pieces or any(one.fallback_ops or one.custom_ops for one in log.executables)
        watching: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if is_native and survey.can_survey() and not observer():
            watching = survey.listing_operators(log, call.target) if due > 1 and uses_torch else survey.timing(log)
        state.surveys = 0
        try:
            with watching:
                return self._run(*call, is_fresh=is_fresh)
        finally:
            state.surveys = due if log.refusal else max(state.surveys, due - 1)

    def _restart(self, state: DispatchState, call: Call, error: Exception) -> Any:
        """Runs a call eagerly after its graph failed. Call it outside the handler, or the two errors are chained."""
        if isinstance(error, FakeKernelError):
            raise error
        with operator_log.paused():
            result = call.run_eagerly()
        state.log.note(f"a call ran eagerly, because its graph failed: {str(error).partition(chr(10))[0]}")
        return result

    def _miss(self, state: DispatchState, call: Call) -> Any:
        if watcher := observer():
            state.log.note(f"a call ran eagerly because {watcher}")
            return call.run_eagerly()
        for held in state.held:
            if held.accepts(call):
                try:
                    return held.run(*call)
                except GraphFailed as failure:
                    error = failure.error
                return self._restart(state, call, error)
        if state.exhausted:
            return call.run_eagerly()
        if state.pieces:
            return state.pieces.run(call)

        if self.checks_dims:
            self.signature.check_dims(self.dynamic, call)
        self._warn_of_gradients(state.log, call)
        try:
            was_traced = self._learn(state, call)
        except Untraceable as failure:
            cause, raised, path = failure.cause, failure.raised, failure.path
        else:
            state.surveys = 2
            result = self._run(*call, is_fresh=was_traced)
            extension.start(self.options)  # only now, so that the first result does not wait for it
            return result

        # An error in the program is eager's to raise. If eager has no complaint, the trace was at fault.
        result = call.run_eagerly() if raised else MISS
        if self.request.fullgraph:
            raise UnsupportedError(f"{self.name} cannot be compiled with fullgraph=True. {cause}")
        pieces = self._give_up_on_one_graph(state, cause)
        self._known_break(call).store(cause)
        state.surveys, pieces.path = 2, path
        try:
            return self._run(*call) if result is MISS else result
        finally:
            pieces.path = None

    def _learn(self, state: DispatchState, call: Call) -> bool:
        """Afterwards something in `state` applies to the call. Returns whether it took a trace."""
        with state.lock:
            if _applies(state, call):  # another thread has seen to it meanwhile
                return False
            log, graphs = state.log, len(state.entries) + len(state.held)
            if not log.admits(self.name, graphs, self._failure(state, call)):
                state.exhausted = True
                return False
            log.refuse_if_forbidden()
            with log.timing("the cache"):
                return self._load_or_trace(state, call, self.options.read_again())

    def _load_or_trace(self, state: DispatchState, call: Call, options: Options) -> bool:
        if not (archive := _open_archive(self._arguments, options, self.definition) if state.may_load else None):
            self._trace(state, call, options, None)
            return True
        if self._load(state, call, archive):
            return False
        with archive.locked():
            if self._load(state, call, archive):
                return False
            if cause := self._known_break(call).load():
                self._give_up_on_one_graph(state, cause)
                return False
            self._trace(state, call, options, archive)
        return True

    def _known_break(self, call: Call) -> KnownBreak:
        return KnownBreak(self.definition, functools.partial(_open_archive, self._arguments, self.options), call)

    @property
    def _arguments(self) -> dict[str, Any]:
        return {"fullgraph": self.request.fullgraph, "dynamic": self.dynamic, "varying": self.varying}

    def _load(self, state: DispatchState, call: Call, archive: Archive) -> bool:
        with collector_paused():
            loaded = archive.load(call, self.scope, self.signature.positional)
        if loaded:
            state.entries = (loaded.linked, *state.entries)
            if loaded.executable:
                state.log.adopt(loaded.executable)
            state.profile.record_loaded(loaded.notes)
        return loaded is not None

    def _trace(self, state: DispatchState, call: Call, options: Options, archive: Archive | None) -> None:
        with phase("imports"):
            warm_up(getattr(call.target, "__self__", call.target), options)
            from lampwork.frontend.dynamo import setup, whole_call

        log, whole = state.log, self.request.fullgraph or options.strict
        is_step = self.steps and generation.cache_of(call.kwargs) is not None
        state.profile.asked = generation.VARYING_IN_A_STEP if is_step else self.asked
        with setup.lock, phase("tracing"):
            sizes = self._sizes(state)
            with whole_call.trace_call(call, self.scope, log.compile_graph, sizes, fullgraph=whole) as traced:
                executable, entry, seen = log.compiled, self._keep(state, traced), state.profile.for_archive()
        log.traced()
        if None in sizes.too_intricate:
            log.compiled_statically(self.name)
        if archive:
            log.cache_misses.append(archive.why_missed)
            if obstacle := archive.store(entry, executable, seen) if entry else "Dynamo dispatches it":
                log.cache_misses.append(Cause(f"a graph was not stored, because {obstacle}"))

    def _keep(self, state: DispatchState, traced: TracedCall) -> Entry | None:
        executable = state.log.compiled
        try:
            linked = link(write_entry(traced), traced.call, self.scope, lambda: executable.run if executable else None)
        except (Inexpressible, Mismatch) as obstacle:
            state.held = (traced.hold(), *state.held)
            state.log.note(f"a graph is dispatched by Dynamo, which is slower, because {obstacle}")
            return None
        state.entries = (linked, *state.entries)
        return linked.entry

    def _give_up_on_one_graph(self, state: DispatchState, cause: Cause) -> FrameCompiler:
        with phase("imports"):
            from lampwork.frontend.dynamo import frames, setup

        with setup.lock:
            state.log.broke(cause)
            open_archive = functools.partial(_open_archive, self._arguments, self.options)
            entries = FrameEntries(self.definition, open_archive, state.log, state.profile)
            state.pieces = state.pieces or frames.FrameCompiler(state.log, self._sizes(state), entries)
            return state.pieces

    def _sizes(self, state: DispatchState) -> SizeHistory:
        from lampwork.frontend.dynamo.dynamic_sizes import SizeHistory

        state.sizes = state.sizes or SizeHistory(self.dynamic, self.signature.positional, state.profile)
        return state.sizes

    def _failure(self, state: DispatchState, call: Call) -> Cause | None:
        if state.entries or not state.held:
            return nearest_failure(state.entries, call, self.signature.positional)
        return state.held[0].failure(call)

    def _warn_of_gradients(self, log: CompileLog, call: Call) -> None:
        module = getattr(call.target, "__self__", call.target)
        if not (isinstance(module, torch.nn.Module) and not module.training and torch.is_grad_enabled()):
            return
        message = f"{self.name} is in eval mode but was called with gradients on; torch.no_grad() is faster"
        if any(parameter.requires_grad for parameter in module.parameters()) and log.note(message):
            warn_of_performance(message)


def _open_archive(arguments: dict[str, Any], options: Options, definition: Definition) -> Archive | None:
    options = options.read_again()
    is_stored = options.cache and options.backend in ("auto", "native", "triton", "inductor")
    return Archive(definition, arguments, options) if is_stored else None


def _applies(state: DispatchState, call: Call) -> bool:
    return (
        state.exhausted
        or state.pieces is not None
        or any(linked.interpreter.check(*call)[1] is None for linked in state.entries)
        or any(held.accepts(call) for held in state.held)
    )


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    for candidate in (inspect.unwrap(function), type(function).__call__):
        if isinstance(scope := getattr(candidate, "__globals__", None), dict):
            return scope
    return {"__name__": __name__, "__builtins__": builtins}
