"""What differs between the supported versions of torch. No other module asks which version it has.

A warm start imports this, so it imports neither Dynamo nor sympy until they are needed.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
from torch._guards import Guard, Source

from lampwork.support.pytorch.patches import patched, patched_entry

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

EFFICIENT_KERNEL_TAKES_GROUPED_HEADS = _VERSION >= (2, 14) and torch.version.hip is None
"""Whether the memory-efficient kernel of `scaled_dot_product_attention` does."""

UNGUARDED_KEY_READERS = ("_iter_operand_keys", "_operand_keys") if _VERSION >= (2, 14) else ()
"""The methods of `SetVariable` that read a dict's keys without guarding them."""

OWN_FRAME_CACHE: dict[str, Any] = {"isolate_recompiles": True} if _VERSION >= (2, 13) else {}
"""Options that keep one function's decisions about a frame from every other. Earlier versions have none."""

SKIPPED_SEQUENCE_FUNCTIONS = ("pack_padded_sequence", *["pad_packed_sequence"] * (_VERSION >= (2, 13)))
"""Those of `torch.nn.utils.rnn` that Dynamo has a rule not to trace."""

AOT_INDUCTOR_SETTINGS = {"aot_inductor.enable_line_tables": False} if _VERSION >= (2, 13) else {}

READ_ATTRIBUTE = "tp_getattro_impl" if _VERSION >= (2, 14) else "var_getattr"
"""The method of Dynamo's variables that takes the translator and an attribute's name."""

CHECKS_OF_NEW_LEAVES = ("_check_requires_grad_intermediate_outputs",) if _VERSION >= (2, 12) else ()
"""The methods of `OutputGraph` that refuse a result which depends on a leaf that the call has made."""

TRACING_CLEARS_FUNCTION_MODES = _VERSION < (2, 12)
"""Whether `compile_frame` takes them off the stack itself. Otherwise its caller must."""


@contextlib.contextmanager
def backports() -> Iterator[None]:
    """Gives a trace the fixes that later versions have."""
    with contextlib.ExitStack() as stack:
        if _VERSION < (2, 13):  # it guards on whether a pooled size is even
            stack.enter_context(patched(import_module("torch._meta_registrations"), div_rtn=operator.floordiv))
        if _VERSION < (2, 12):
            answers = import_module("torch._dynamo.variables.torch").tracing_state_functions()
            stack.enter_context(patched_entry(answers, torch.compiler.is_exporting, torch.compiler.is_exporting()))
            fakes, op = (
                import_module("torch._subclasses.fake_impls").op_implementations_dict,
                torch.ops.aten.slice.Tensor,
            )
            stack.enter_context(patched_entry(fakes, op, functools.partial(_slice, fakes[op])))
        yield


def _slice(
    original: Any, mode: Any, op: Any, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """Version 2.11 takes the length of a slice that may be clipped or empty for one that depends on data."""
    holds = import_module("torch.fx.experimental.symbolic_shapes").guard_or_false

    def clip(bound: Any, size: Any) -> Any:
        if holds(bound >= 0):
            return bound if holds(bound <= size) else size if holds(bound > size) else torch.sym_min(bound, size)
        if holds(bound < 0):
            return bound + size if holds(bound >= -size) else torch.sym_max(bound + size, 0)
        return None

    if x.dim() and step > 0:
        shape, strides = list(x.shape), list(x.stride())
        first = clip(0 if start is None else start, shape[dim])
        last = shape[dim] if end is None or (type(end) is int and end == sys.maxsize) else clip(end, shape[dim])
        if first is not None and last is not None:
            length = last - first if holds(last >= first) else torch.sym_max(last - first, 0)
            offset = x.storage_offset() + first * strides[dim]
            shape[dim], strides[dim] = (length + step - 1) // step, strides[dim] * step
            return x.as_strided(shape, strides, offset)
    return original(mode, op, x, dim, start, end, step)


def inductor_march(march: str) -> contextlib.AbstractContextManager[Any]:
    """Has Inductor build for an instruction set. Before 2.13 it has no such setting, and builds for this CPU."""
    if _VERSION >= (2, 13):
        return import_module("torch._inductor.config").patch({"cpp.march": march})  # type: ignore[no-any-return]
    builder = import_module("torch._inductor.cpp_builder")
    native = builder._get_optimization_cflags

    def flags(*args: Any, **keywords: Any) -> tuple[list[str], list[str]]:
        compiling, linking = native(*args, **keywords)
        return [f"march={march}" if flag == "march=native" else flag for flag in compiling], linking

    return patched(builder, _get_optimization_cflags=flags)


def without_report_of_side_effects() -> contextlib.AbstractContextManager[Any]:
    """Since 2.12 Dynamo lists them after every trace, for export, and imports all of export to do so."""
    if _VERSION < (2, 12):
        return contextlib.nullcontext()
    graph = import_module("torch._dynamo.output_graph").OutputGraph
    return patched(graph, get_replayed_side_effect_source_refs=lambda *_, **__: [])


def forget_special_methods() -> None:
    """Dynamo remembers which a class has, though a program may add one."""
    if _VERSION >= (2, 12):
        import_module("torch._dynamo.variables.object_protocol")._get_cached_slots.cache_clear()
    if _VERSION >= (2, 14):
        base = import_module("torch._dynamo.variables.base")
        base._tp_type.cache_clear()
        base._compute_slotdefs.cache_clear()


def dict_key_class() -> Any:
    """What Dynamo wraps the keys of a traced dict or set in."""
    if _VERSION >= (2, 12):
        return import_module("torch._dynamo.variables.hashable").HashableTracker
    return import_module("torch._dynamo.variables.dicts").ConstDictVariable._HashableTracker


def reads_context_variable(source: Source) -> bool:
    """Versions before 2.14 break the graph at `ContextVar.get`."""
    return _VERSION >= (2, 14) and type(source) is import_module("torch._dynamo.source").ContextVarGetSource


def size_hint(size: int | torch.SymInt, fallback: int) -> int:
    """The value that a size had in the example, or `fallback` where it comes from data. It adds no guard."""
    shapes = import_module("torch.fx.experimental.symbolic_shapes")
    hint = shapes.optimization_hint if _VERSION >= (2, 12) else shapes.size_hint
    return int(hint(size, fallback=fallback))


def redispatch(operator: Any, types: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Runs a composite operator's own kernel, while the function mode that intercepted it stays active."""
    if _VERSION >= (2, 13):
        return torch.overrides.redispatch_function(operator, types, args, keywords)
    return operator.decompose(*args, **keywords)


def dynamic_by_name(is_dynamic_source: Callable[..., bool], name: str, dim: int | None) -> bool:
    """Asks torch's own list of dynamic sources, which names single dimensions only since 2.13."""
    return is_dynamic_source(name, dim) if _VERSION >= (2, 13) else is_dynamic_source(name)


def inlined_torch_function(output: Any) -> bool:
    """Whether Dynamo wraps the graph so that a subclass's `__torch_function__` does not apply twice."""
    return _VERSION >= (2, 12) and bool(output.torch_function_subclass_inlined)


def presence_guard(source: Source, name: str) -> Guard:
    """A guard on whether the object at a source has an attribute."""
    check = import_module("torch._dynamo.guards").GuardBuilder.HASATTR
    if _VERSION >= (2, 12):
        return source.make_guard(functools.partial(check, attr=name))
    return import_module("torch._dynamo.source").AttrSource(source, name).make_guard(check)  # type: ignore[no-any-return]


def guard_subject(guard: Guard) -> tuple[Source, dict[str, Any]]:
    """What a guard is on, and its options. Version 2.11 puts `hasattr`'s guard on the attribute, not on its owner."""
    source: Any = guard.originating_source
    if _VERSION >= (2, 12) or guard.create_fn_name() != "HASATTR":
        return source, getattr(guard.create_fn, "keywords", {})
    source = source.base if isinstance(source, import_module("torch._dynamo.source").NNModuleSource) else source
    return source.base, {"attr": getattr(source, "member", "__code__")}
