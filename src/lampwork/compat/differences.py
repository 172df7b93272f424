"""What differs between the supported versions of torch. No other module asks which version it has.

A warm start imports this, so it imports neither Dynamo nor sympy until they are needed.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch._guards import Guard, Source

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

EFFICIENT_KERNEL_TAKES_GROUPED_HEADS = _VERSION >= (2, 14) and torch.version.hip is None
"""Of the kernels behind `scaled_dot_product_attention`."""

UNGUARDED_KEY_READERS = ("_iter_operand_keys", "_operand_keys") if _VERSION >= (2, 14) else ()
"""The methods of `SetVariable` that read a dict's keys without guarding them."""

OWN_FRAME_CACHE: dict[str, Any] = {"isolate_recompiles": True} if _VERSION >= (2, 13) else {}
"""Options that keep one function's decisions about a frame from every other. Earlier versions have none."""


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


def guard_subject(guard: Guard) -> tuple[Source, dict[str, Any]]:
    """What a guard is on, and its options. Version 2.11 puts `hasattr`'s guard on the attribute, not on its owner."""
    source: Any = guard.originating_source
    if _VERSION >= (2, 12) or guard.create_fn_name() != "HASATTR":
        return source, getattr(guard.create_fn, "keywords", {})
    source = source.base if isinstance(source, import_module("torch._dynamo.source").NNModuleSource) else source
    return source.base, {"attr": getattr(source, "member", "__code__")}
