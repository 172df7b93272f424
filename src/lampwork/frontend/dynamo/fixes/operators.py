"""Guards what is put in the graph whole. Dynamo takes torch's functions and a tensor's methods to be torch's own."""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import utils
from torch._library.custom_ops import OPDEFS

from lampwork.frontend.dynamo.fixes.hooks import around, break_graph, current_frame
from lampwork.frontend.dynamo.fixes.reads import OPERATORS, Reads
from lampwork.frontend.dynamo.fixes.untraced import names_in, reads_of, state_read_by
from lampwork.frontend.dynamo.observations import is_code, is_constant
from lampwork.frontend.dynamo.records import is_fixed
from lampwork.support.pytorch import aten, custom_operators
from lampwork.support.trees import leaves

_INTERNAL = re.compile(r"lampwork\.|torch\._(?!tensor$)")


@contextlib.contextmanager
def guarding_operators() -> Iterator[None]:
    seen: set[tuple[Reads, Any]] = set()

    def run_node(original: Callable[..., Any], tracer: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
        reads = Reads.of(current_frame())
        if (reads, node.target) not in seen:
            _guard_target(reads, node)
            seen.add((reads, node.target))
        _refuse_stateful_backward(node.target, args)
        return original(tracer, node, args, *rest)

    with around(utils, "run_node", run_node):
        yield


def _guard_target(reads: Reads, node: fx.Node) -> None:
    function: Any = node.target
    if node.op == "call_method":
        reads.look_up(Tensor, function)
        function = getattr(Tensor, function, None)
    elif getattr(function, "__module__", None) == "_operator":
        name = function.__name__.rstrip("_")
        names = OPERATORS & {f"__{name}__", f"__r{name}__", f"__{name.removeprefix('i')}__"}
        reads.look_up(Tensor, *names)
        for method in names:
            _guard_function(reads, getattr(Tensor, method, None))
    _guard_function(reads, function)


def _guard_function(reads: Reads, function: Any) -> None:
    if type(function) is not types.FunctionType or _INTERNAL.match(function.__module__ or ""):
        return
    is_torchs = is_fixed(function.__code__)
    for read in reads_of(function):
        if read.owner is not None and (is_code(read.value) or (not is_torchs and is_constant(read.value))):
            reads.look_up(read.owner, read.name, by_value=True)
        elif not is_torchs and read.is_state:
            break_graph(f"{function.__name__} runs in Python, because it is not traced and reads {read.name}")
    reads.look_up(Tensor, *(name for name in names_in(function.__code__) if hasattr(Tensor, name)))


def _refuse_stateful_backward(target: Any, args: Any) -> None:
    operator = custom_operators.only_overload(target)
    if not isinstance(operator, aten.Operator) or operator.name() not in OPDEFS or not torch.is_grad_enabled():
        return
    needs_gradients = any(isinstance(x, Tensor) and x.requires_grad for x in leaves(args))
    if needs_gradients and (name := state_read_by(OPDEFS[operator.name()]._backward_fn)):
        break_graph(
            f"{operator.name()} runs in torch, because its backward reads {name}, which may change before it runs"
        )
