"""Lets a checkpoint's region change attributes that it puts back, as a context manager does.

Eager repeats a region's side effects in the backward pass, so Dynamo refuses them all. These have none to repeat.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.base import is_side_effect_safe
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from lampwork.frontend.dynamo.fixes.hooks import around, around_instructions, break_graph, current_frame
from lampwork.support.pytorch.differences import READ_ATTRIBUTE
from lampwork.support.pytorch.patches import patched


@contextlib.contextmanager
def eagers_checkpoints() -> Iterator[None]:
    with around(CheckpointHigherOrderVariable, "_call_function", _checkpoint):
        yield


def _checkpoint(original: Callable[..., Any], variable: Any, tx: Any, args: Any, keywords: Any) -> Any:
    mode = keywords.get("use_reentrant")
    is_reentrant = mode is None or mode.as_python_constant() is not False
    if is_reentrant and torch.is_grad_enabled() and not any(one.is_tensor() and one.requires_grad for one in args[1:]):
        break_graph("A reentrant checkpoint gives no gradients, since none of its arguments needs one")
    changes: dict[tuple[int, str], list[Any]] = {}

    def store(
        original: Callable[..., Any], effects: Any, item: Any, name: str, value: Any, *rest: Any, **more: Any
    ) -> Any:
        is_from_outside = (
            isinstance(item, variables.UserDefinedObjectVariable)
            and item.mutation_type is not None
            and not is_side_effect_safe(item.mutation_type)
        )
        if not is_from_outside or not (
            effects.has_pending_mutation_of_attr(item, name) or name in getattr(item.value, "__dict__", ())
        ):
            return original(effects, item, name, value, *rest, **more)
        if (id(item), name) not in changes:
            changes[id(item), name] = [getattr(item, READ_ATTRIBUTE)(current_frame(), name)] * 2
        changes[id(item), name][1] = value
        with patched(SideEffects, check_allowed_side_effect=lambda *_: True):
            return original(effects, item, name, value, *rest, **more)

    with around(SideEffects, "store_attr", store), around_instructions(("STORE_ATTR",), _store_attribute):
        result = original(variable, tx, args, keywords)
    for (_, name), (before, after) in changes.items():
        if not _is_same(before.realize(), after.realize()):
            break_graph(f"A checkpoint runs in Python, because its region changes the attribute {name}")
    return result


def _store_attribute(original: Callable[..., None], tx: Any, instruction: Any) -> None:
    """A region may make a tensor that requires gradients, as T5's layers do. Dynamo takes that only as a method."""
    value, owner = tx.stack[-2:]
    if instruction.argval == "requires_grad" and owner.is_tensor() and not owner.source and value.is_python_constant():
        owner.call_method(tx, "requires_grad_", [value], {})
        tx.popn(2)
    else:
        original(tx, instruction)


def _is_same(one: Any, other: Any) -> bool:
    are_constants = all(isinstance(each, variables.ConstantVariable) for each in (one, other))
    return one is other or (are_constants and repr(one.value) == repr(other.value))
