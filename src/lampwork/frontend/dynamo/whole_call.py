"""Traces one call as one graph. Dynamo's frame hook is not involved, and its cache is neither read nor written."""

from __future__ import annotations

import builtins
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.source import AttrSource, LocalSource
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as function_modes
from torch._guards import CompileContext, GuardsSet, compile_context
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from lampwork.frontend.dynamo import setup
from lampwork.frontend.dynamo.dynamic_sizes import SizeHistory
from lampwork.frontend.dynamo.fixes.sequences import may_unroll
from lampwork.frontend.dynamo.missing_guards import add_missing_guards, guard_function
from lampwork.frontend.dynamo.object_ids import Addresses
from lampwork.frontend.dynamo.records import Assumption, Call, Cause, Path, is_part_of_dynamo
from lampwork.frontend.dynamo.traces import Trace
from lampwork.support.garbage import collector_paused
from lampwork.support.pytorch.differences import TRACING_CLEARS_FUNCTION_MODES
from lampwork.support.pytorch.literals import Inexpressible
from lampwork.support.pytorch.patches import patched

# The functions that Dynamo's bytecode calls, and the operations that stand for them.
_HELPERS = {
    ("torch", "_as_tensor_fullprec"): "as_tensor",
    ("torch._dynamo.utils", "call_size"): "size",
    ("torch._dynamo.utils", "call_stride"): "stride",
    ("torch._dynamo.utils", "call_storage_offset"): "storage_offset",
    ("torch._dynamo.utils", "dict_getitem"): "dict_item",
    ("torch._dynamo.utils", "dict_keys_getitem"): "key_at",
    ("torch._dynamo.utils", "list_getitem"): "list_item",
    ("torch._dynamo.utils", "object_delattr_ignore_descriptor"): "del_in_vars",
    ("torch._dynamo.utils", "object_new"): "new",
    ("torch._dynamo.utils", "object_setattr_ignore_descriptor"): "set_in_vars",
}
_NO_CELLS: Any = ()


def _call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame that is traced. So every source starts at one of three names, and no arguments have to be bound."""
    return target(*args, **kwargs)


@contextlib.contextmanager
def trace_call(
    call: Call, scope: dict[str, Any], compiler: setup.GraphCompiler, sizes: SizeHistory, *, fullgraph: bool
) -> Iterator[TracedCall]:
    """Traces `call`. The trace can be read until the block ends.

    `scope` is the globals of the user's function. Dynamo finds any others by importing their module, which fails for
    a file that was run without being imported.
    """
    backend = functools.partial(setup.compile_graph, compiler)
    with collector_paused(), contextlib.ExitStack() as stack:
        stack.callback(may_unroll.reset, may_unroll.set(fullgraph))
        traced = setup.attempt(lambda: TracedCall(call, scope, backend), sizes)
        try:
            yield traced
        finally:
            traced.release()


class TracedCall(Trace):
    """Dynamo's result: guards, and bytecode that gathers the graph's arguments, calls it and builds the result."""

    def __init__(self, call: Call, scope: dict[str, Any], backend: setup.GraphCompiler) -> None:
        self._id = convert_frame.get_compile_id({})
        self._addresses = Addresses()
        with self._session(clears_modes=not TRACING_CLEARS_FUNCTION_MODES), self._addresses.watched():
            try:
                self._result = convert_frame.compile_frame(
                    _call.__code__, scope, call._asdict(), vars(builtins), _NO_CELLS, backend, True, set()
                )
            except Exception as failure:
                failed = getattr(failure, "_torch_dynamo_tracer_output", None)
                if failed and failed.output_graph_for_cleanup:
                    setup.uninstall(failed.output_graph_for_cleanup.cleanups)
                raise
            assert self._result.tracer_output.output_graph is not None
            super().__init__(self._result.tracer_output.output_graph, call, scope, Path)
            self._guard_target()
        self.bytecode: types.CodeType = self._result.bytecode

    @property
    def graph_outputs(self) -> int:
        outputs: Any = self._output.graph.output_node().args[0]
        return len(outputs)

    def assumptions(self) -> list[Assumption]:
        taken, read = self._addresses.taken.items(), self._addresses.read
        return [
            *super().assumptions(),
            *(Assumption("address", self._reader.path(at), (n in read,)) for at, n in taken),
        ]

    def global_path(self, name: str) -> Path:
        """What a global name in the bytecode stands for."""
        if name in self._output.installed_globals and name.startswith("__compiled_fn"):
            return Path("graph")
        return self._reader.global_path(name)

    @staticmethod
    def helper(module: str, name: str) -> str | None:
        """The operation that stands for a function that the bytecode takes from a module, if it is Dynamo's own."""
        if is_part_of_dynamo(module) and (module, name) not in _HELPERS:
            raise Inexpressible(f"its result is built by {module}.{name}")
        return _HELPERS.get((module, name))

    def hold(self) -> HeldCall:
        """Leaves the trace with Dynamo: its guards decide, and its bytecode runs."""
        with self._session(), setup.settings(is_restartable=True), function_modes.temp_restore_stack():
            for source in self._addresses.taken:
                self._output.guards.add(source.make_guard(GuardBuilder.ID_MATCH))
            guards = _Guards(_call.__code__, self._output)
        cleanups, self._output.cleanups = self._output.cleanups, []
        return HeldCall(guards, types.FunctionType(self.bytecode, self.scope), cleanups)

    def release(self) -> None:
        setup.uninstall(self._output.cleanups)
        # Weak references to the user's tensors would block `swap_tensors`.
        self._output.tracing_context.tensor_to_context.clear()
        for fake_mode in (self._output.tracing_context.fake_mode, getattr(self._output, "_old_fake_mode", None)):
            convert_frame._clear_fake_mode_weakrefs(fake_mode)
        self._output.local_scope = {}
        self._output.tracing_context.guards_context.dynamo_guards = GuardsSet()

    @contextlib.contextmanager
    def _session(self, clears_modes: bool = True) -> Iterator[None]:
        with (
            compile_context(CompileContext(self._id)),
            get_metrics_context(),
            dynamo_timed("lampwork"),
            patched(torch.compiler, _is_compiling_flag=True),
            _use_lazy_graph_module(True),
            function_modes if clears_modes else contextlib.nullcontext(),
        ):
            yield

    def _guard_target(self) -> None:
        source = LocalSource("target")
        self._output.guards.add(source.make_guard(GuardBuilder.TYPE_MATCH))
        if isinstance(function := getattr(self.call.target, "__func__", None), types.FunctionType):
            guard_function(self._output, AttrSource(source, "__func__"), function)
        add_missing_guards(self._output)  # again, since the backend is not called for an empty graph


class HeldCall:
    """A trace that no entry can express. It lasts as long as this object, and never leaves the process."""

    def __init__(self, guards: _Guards, function: Callable[..., Any], cleanups: list[Any]) -> None:
        self._guards, self.run = guards, function
        weakref.finalize(self, setup.uninstall, cleanups).atexit = False

    def accepts(self, call: Call) -> bool:
        return not self._guards.stale and self._guards.guard_manager.check(call._asdict())

    def failure(self, call: Call) -> Cause:
        failure = setup.guard_failure(self._guards.guard_manager, call._asdict())
        return failure or Cause("an object that the graph depended on has been deleted")


class _Guards(CheckFunctionManager):
    stale = False

    def invalidate(self, obj_str: str) -> None:
        """An object that is guarded by its address has died, and another may take the address."""
        self.stale = True
