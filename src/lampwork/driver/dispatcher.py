"""One compiled function: runs a routine that applies to the call, and on a miss makes one."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from lampwork.backends.base import NeedsTracing
from lampwork.backends.choice import warm_up
from lampwork.backends.restart import GraphFailed
from lampwork.capture import write_entry
from lampwork.capture.profile_keeper import ProfileKeeper, forget_profiles
from lampwork.capture.signature import Signature
from lampwork.compat.source_names import SourceNames, count_wrappers
from lampwork.compat.state import observer, opaque_to_dynamo
from lampwork.compat.tracing import Call, Cause, Inexpressible, Untraceable
from lampwork.config import PRIVATE, Options, resolve
from lampwork.driver.archive import Archive, Definition
from lampwork.driver.linker import Mismatch, Routine, link
from lampwork.driver.objections import objection
from lampwork.driver.recompiles import Ledger
from lampwork.driver.walk import MISS, helper
from lampwork.errors import FakeKernelError, PerformanceWarning, UnsupportedError
from lampwork.phases import phase

if TYPE_CHECKING:
    from lampwork.capture.entry import Entry
    from lampwork.compat.dynamo_call import HeldCall, TracedCall
    from lampwork.compat.dynamo_frames import FrameCompiler
    from lampwork.compat.dynamo_sizes import SizeHistory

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
        dispatcher.memory.lock = threading.RLock()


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
        chosen = {name: given[name] for name in given.keys() - {"keywords", *PRIVATE} if given[name] != defaults[name]}
        return _load_request, (self.fullgraph, self.dynamic, chosen)


def _load_request(fullgraph: bool, dynamic: Any, chosen: dict[str, Any]) -> Request:
    return Request(fullgraph, dynamic, resolve(**chosen))


@dataclasses.dataclass
class Memory:
    """What a compiled function has learnt from its calls. A call takes the first of these that applies to it."""

    ledger: Ledger
    profile: ProfileKeeper
    routines: tuple[Routine, ...] = ()
    held: tuple[HeldCall, ...] = ()
    """Whole graphs that no entry can express."""
    pieces: FrameCompiler | None = None
    """Takes every other call, once a call has broken the graph."""
    exhausted: bool = False
    """Every other call runs eagerly."""
    sizes: SizeHistory | None = None
    may_load: bool = True
    """False once a graph that was loaded has proved unable to take a call."""
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    """Held while a graph is loaded or traced."""

    def discard(self, routine: Routine) -> None:
        self.routines, self.may_load = tuple(one for one in self.routines if one is not routine), False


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
        self.forget()
        _dispatchers.add(self)

    def forget(self) -> None:
        ledger = Ledger(self.options, self.signature.positional, self.dynamic)
        profile = ProfileKeeper(self.name, self.source_names, self.options, self.varying, static=self.dynamic is False)
        self.memory = Memory(ledger, profile, exhausted=not self.options.enabled)

    @opaque_to_dynamo
    def dispatch(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_fresh: bool = False) -> Any:
        """`is_fresh` says that a graph has just been traced for this very call."""
        if torch.compiler.is_dynamo_compiling():  # something around this call is being compiled, and takes it in
            return target(*args, **kwargs)
        memory = self.memory
        for routine in memory.routines:
            try:
                if (result := routine.walk.run(target, args, kwargs)) is not MISS:
                    return result
            except NeedsTracing:
                memory.discard(routine)
            except GraphFailed as failure:
                error = failure.error
                if not isinstance(error, FakeKernelError) or is_fresh:
                    break
                memory.discard(routine)  # what the fake kernel reads may have changed
        else:
            return self._miss(memory, Call(target, args, kwargs))
        return self._restart(memory, Call(target, args, kwargs), error)

    def _restart(self, memory: Memory, call: Call, error: Exception) -> Any:
        """Outside the handler, so that eager's error is not shown as following from ours."""
        if isinstance(error, FakeKernelError):
            raise error
        result = call.run_eagerly()
        memory.ledger.note(f"a call ran eagerly, because its graph failed: {str(error).partition(chr(10))[0]}")
        return result

    def _miss(self, memory: Memory, call: Call) -> Any:
        if watcher := observer():
            memory.ledger.note(f"a call ran eagerly because {watcher}")
            return call.run_eagerly()
        for held in memory.held:
            if held.accepts(call):
                try:
                    return held.run(*call)
                except GraphFailed as failure:
                    error = failure.error
                return self._restart(memory, call, error)
        if memory.exhausted:
            return call.run_eagerly()
        if memory.pieces:
            return memory.pieces.run(call)

        if self.checks_dims:
            self.signature.check_dims(self.dynamic, call)
        self._warn_of_gradients(memory.ledger, call)
        try:
            was_traced = self._learn(memory, call)
        except Untraceable as failure:
            cause, raised = failure.cause, failure.raised
        else:
            result = self.dispatch(*call, is_fresh=was_traced)
            helper.start(self.options)  # only now, so that the first result does not wait for it
            return result

        # An error in the program is eager's to raise. If eager has no complaint, the trace was at fault.
        result = call.run_eagerly() if raised else MISS
        if self.request.fullgraph:
            raise UnsupportedError(f"{self.name} cannot be compiled with fullgraph=True. {cause}")
        self._give_up_on_one_graph(memory, cause)
        return self.dispatch(*call) if result is MISS else result

    def _learn(self, memory: Memory, call: Call) -> bool:
        """Afterwards something in `memory` applies to the call. Returns whether it took a trace."""
        with memory.lock:
            if _applies(memory, call):  # another thread has seen to it meanwhile
                return False
            ledger, graphs = memory.ledger, len(memory.routines) + len(memory.held)
            if not ledger.admits(self.name, graphs, self._objection(memory, call)):
                memory.exhausted = True
                return False
            ledger.refuse_if_forbidden()
            with ledger.timing("the cache"):
                return self._load_or_trace(memory, call, self.options.read_again())

    def _load_or_trace(self, memory: Memory, call: Call, options: Options) -> bool:
        if not (options.cache and memory.may_load and options.backend in ("auto", "native", "inductor")):
            self._trace(memory, call, options, None)
            return True
        arguments = {"fullgraph": self.request.fullgraph, "dynamic": self.dynamic, "varying": self.varying}
        archive = Archive(self.definition, arguments, options)
        if not self._load(memory, call, archive):
            # A graph with gradients is not stored, so ranks that waited would only trace one after another.
            with contextlib.nullcontext() if _needs_gradients(call) else archive.locked():
                if not self._load(memory, call, archive):
                    self._trace(memory, call, options, archive)
                    return True
        return False

    def _load(self, memory: Memory, call: Call, archive: Archive) -> bool:
        if loaded := archive.load(call, self.scope, self.signature.positional):
            memory.routines = (loaded.routine, *memory.routines)
            if loaded.executable:
                memory.ledger.adopt(loaded.executable)
            memory.profile.record_loaded(loaded.sizes)
        return loaded is not None

    def _trace(self, memory: Memory, call: Call, options: Options, archive: Archive | None) -> None:
        with phase("imports"):
            warm_up(options)
            from lampwork.compat import dynamo_call, dynamo_setup, dynamo_sizes

        ledger, whole = memory.ledger, self.request.fullgraph
        with dynamo_setup.lock, phase("tracing"):
            sizes = memory.sizes or dynamo_sizes.SizeHistory(self.dynamic, self.signature.positional, memory.profile)
            memory.sizes = sizes
            with dynamo_call.trace_call(call, self.scope, ledger.compile_graph, sizes, fullgraph=whole) as traced:
                executable, entry, seen = ledger.compiled, self._keep(memory, traced), memory.profile.for_archive()
        ledger.traced()
        if archive:
            ledger.cache_misses.append(archive.why_missed)
            if obstacle := archive.store(entry, executable, seen) if entry else "Dynamo dispatches it":
                ledger.cache_misses.append(Cause(f"a graph was not stored, because {obstacle}"))

    def _keep(self, memory: Memory, traced: TracedCall) -> Entry | None:
        executable = memory.ledger.compiled
        try:
            routine = link(write_entry(traced), traced.call, self.scope, lambda: executable.run if executable else None)
        except (Inexpressible, Mismatch) as obstacle:
            memory.held = (traced.hold(), *memory.held)
            memory.ledger.note(f"a graph is dispatched by Dynamo, which is slower, because {obstacle}")
            return None
        memory.routines = (routine, *memory.routines)
        return routine.entry

    def _give_up_on_one_graph(self, memory: Memory, cause: Cause) -> None:
        from lampwork.compat import dynamo_frames, dynamo_setup

        with dynamo_setup.lock:
            assert memory.sizes is not None
            memory.ledger.broke(cause)
            if self.options.cache and not memory.pieces:
                memory.ledger.cache_misses.append(Cause("a call that breaks the graph is not stored", cause.line))
            memory.pieces = memory.pieces or dynamo_frames.FrameCompiler(memory.ledger, memory.sizes)

    def _objection(self, memory: Memory, call: Call) -> Cause | None:
        if memory.routines or not memory.held:
            return objection(memory.routines, call, self.signature.positional)
        return memory.held[0].objection(call)

    def _warn_of_gradients(self, ledger: Ledger, call: Call) -> None:
        module = getattr(call.target, "__self__", call.target)
        if not (isinstance(module, torch.nn.Module) and not module.training and torch.is_grad_enabled()):
            return
        message = f"{self.name} is in eval mode but was called with gradients on; torch.no_grad() is faster"
        if any(parameter.requires_grad for parameter in module.parameters()) and ledger.note(message):
            warnings.warn(message, PerformanceWarning, stacklevel=5)


def _applies(memory: Memory, call: Call) -> bool:
    return (
        memory.exhausted
        or memory.pieces is not None
        or any(routine.walk.check(*call)[1] is None for routine in memory.routines)
        or any(held.accepts(call) for held in memory.held)
    )


def _needs_gradients(call: Call) -> bool:
    module = getattr(call.target, "__self__", call.target)
    weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
    given = (*call.args, *call.kwargs.values(), *weights)
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in given)


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    for candidate in (inspect.unwrap(function), type(function).__call__):
        if isinstance(scope := getattr(candidate, "__globals__", None), dict):
            return scope
    return {"__name__": __name__, "__builtins__": builtins}
