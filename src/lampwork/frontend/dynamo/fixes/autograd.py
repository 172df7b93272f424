"""Keeps out of the graph any Python that must run during the backward pass.

Dynamo traces a custom `backward`, or a hook, along with the forward pass. That is right only if the code depends on
nothing but its gradients and what the forward pass left for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables import misc

from lampwork.frontend.dynamo.fixes.backward_modes import following_grad_mode
from lampwork.frontend.dynamo.fixes.hooks import around, break_graph, object_of
from lampwork.frontend.dynamo.fixes.reads import Reads
from lampwork.frontend.dynamo.fixes.sources import is_guardable
from lampwork.frontend.dynamo.fixes.untraced import names_in, reads_of
from lampwork.frontend.dynamo.observations import is_code
from lampwork.frontend.dynamo.records import is_fixed
from lampwork.support.pytorch import process_groups


@contextlib.contextmanager
def eagers_autograd() -> Iterator[None]:
    with (
        around(misc.AutogradFunctionVariable, "call_apply", _apply),
        around(variables.TensorVariable, "_method_register_hook", _register_hook),
    ):
        yield


def _apply(original: Callable[..., Any], variable: Any, tx: Any, args: Any, keywords: Any) -> Any:
    kind = variable.fn_cls
    title = f"{kind.__name__} runs in Python, because"
    if torch._C._are_functorch_transforms_active():
        break_graph(f"{title} it is under a transform of torch.func")
    reads = Reads.of(tx)
    reads.look_up(kind, "forward", "setup_context", "backward")
    needs_gradients = any(one.is_tensor() and one.requires_grad for one in _leaves(args, keywords))
    if needs_gradients and torch.is_grad_enabled() and not is_fixed(kind.forward.__code__):
        if any("set_materialize_grads" in names_in(one.__code__) for one in (kind.forward, kind.setup_context)):
            break_graph(f"{title} it calls set_materialize_grads")
        for read in reads_of(kind.backward):
            if read.is_state:
                break_graph(f"{title} its backward reads {read.name}, which may change before it runs")
        if mutable := next(filter(_is_mutable_and_from_outside, _leaves(args, keywords)), None):
            break_graph(
                f"{title} it takes a {mutable.python_type().__name__}, which may change before its backward runs"
            )
    with following_grad_mode(tx.output, title):
        return original(variable, tx, args, keywords)


def _leaves(args: Any, keywords: Any) -> list[Any]:
    found = [one.realize() for one in (*args, *keywords.values())]
    for one in found:
        if isinstance(one, variables.TupleVariable | variables.ListVariable):
            found += (item.realize() for item in one.items)
    return found


def _is_mutable_and_from_outside(variable: Any) -> bool:
    kinds = variables.UserDefinedObjectVariable | variables.ConstDictVariable | variables.ListVariable
    value = object_of(variable)
    return (
        isinstance(variable, kinds)
        and is_guardable(variable.source)
        and not (is_code(value) or process_groups.is_group(value))
    )


def _register_hook(original: Callable[..., Any], variable: Any, *args: Any, **keywords: Any) -> Any:
    if not variable.source:
        break_graph("A hook on a tensor that the call makes is registered in Python")
    return original(variable, *args, **keywords)
