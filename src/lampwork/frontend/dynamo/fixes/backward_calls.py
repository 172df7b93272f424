"""Puts `Tensor.backward` and `torch.autograd.grad` in the graph, where no gradient has to leave it.

Dynamo can do so too, but has no guard on an argument's history or hooks, and refuses to return the loss.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._guards import Guard

from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.dynamo.fixes.hooks import Replays, around, break_graph, state_of, value_at
from lampwork.frontend.dynamo.fixes.sources import is_guardable
from lampwork.support.pytorch import autograd, differences

_IN_TORCH = "The backward pass is run by torch, because"
_BACKWARD, _GRAD = inspect.signature(Tensor.backward), inspect.signature(torch.autograd.grad)


@contextlib.contextmanager
def backward_in_the_graph() -> Iterator[None]:
    with (
        around(variables.TensorVariable, "method_backward", _backward),
        around(variables.TorchInGraphFunctionVariable, "call_function", _call),
        contextlib.ExitStack() as stack,
    ):
        for name in differences.CHECKS_OF_NEW_LEAVES:
            stack.enter_context(around(OutputGraph, name, _check_new_leaves))
        yield


def _backward(_: Any, loss: Any, tx: Any, *args: Any, **keywords: Any) -> Any:
    given = _BACKWARD.bind(loss, *args, **keywords).arguments
    if any(_is_given(given.get(name)) for name in ("create_graph", "inputs")):
        break_graph(f"{_IN_TORCH} it has create_graph or inputs")
    reached, makes_leaves = _arguments_behind(tx, [loss])
    if makes_leaves or not reached:
        break_graph(f"{_IN_TORCH} it leads to a tensor that the call has made")
    for leaf in reached:
        _require_leaf(tx, leaf)
        _require_no_hooks(tx, leaf)
    passed = {"grad_outputs": given.get("gradient"), "retain_graph": given.get("retain_graph")}
    passed = {name: one for name, one in passed.items() if one is not None}
    leaves = variables.ListVariable(reached)
    grads = _add_node(tx, [loss, leaves], passed | {"allow_unused": variables.ConstantVariable.create(True)})
    if any(one.is_tensor() and _example(one).layout != torch.strided for one in grads.items):
        break_graph(f"{_IN_TORCH} a gradient is sparse")
    return tx.inline_user_function_return(variables.UserFunctionVariable(accumulate), [leaves, grads], {})  # type: ignore[arg-type]


def accumulate(leaves: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """It is traced."""
    with torch.no_grad():
        for leaf, grad in zip(leaves, grads, strict=True):
            if grad is not None and leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(grad)
            elif grad is not None and leaf.grad is not None:
                leaf.grad.add_(grad)


def _call(original: Callable[..., Any], function: Any, tx: Any, args: Any, keywords: Any) -> Any:
    if function.value is not torch.autograd.grad:
        return original(function, tx, args, keywords)
    given = _GRAD.bind(*args, **keywords).arguments
    if _is_given(given.get("is_grads_batched")) or torch._C._are_functorch_transforms_active():
        break_graph(f"{_IN_TORCH} it is under a transform")
    outputs, inputs = _tensors(given["outputs"]), _tensors(given["inputs"])
    wanted = [one for one in _arguments(tx) if any(_example(one) is _example(other) for other in inputs)]
    for one in wanted:
        _require_no_hooks(tx, one)
    # Outside the graph, an argument with a history may lead to one of those.
    for one in _arguments_behind(tx, outputs)[0]:
        if any(other is not one for other in wanted):
            _require_leaf(tx, one)
    return _add_node(tx, args, keywords)


def _add_node(tx: Any, args: Any, keywords: Any) -> Any:
    if tx.output.current_tracer is not tx.output.root_tracer or torch.is_anomaly_enabled():
        break_graph(f"{_IN_TORCH} it is inside a checkpoint or a branch, or looks for anomalies")
    proxy = tx.output.create_proxy("call_function", torch.autograd.grad, *proxy_args_kwargs(args, keywords))
    return wrap_fx_proxy(tx, proxy)


def _check_new_leaves(original: Callable[..., Any], output: Any, results: Sequence[Any], tx: Any) -> None:
    """Dynamo refuses to return what depends on a leaf that the call has made, as a gradient penalty does.

    No one can see the gradient of a leaf that stays inside. It matters only to a result that has no other history.
    """
    if output.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return
    if any(one.is_tensor() and not one.source for one in output.leaf_var_creation_order):
        original(output, [one for one in results if not (one.is_tensor() and _arguments_behind(tx, [one])[0])], tx)


def _is_given(variable: Any) -> bool:
    return variable is not None and not (variable.is_python_constant() and not variable.as_python_constant())


def _tensors(variable: Any) -> list[Any]:
    variable = variable.realize()
    items = variable.items if isinstance(variable, variables.BaseListVariable) else [variable]
    if not all(one.is_tensor() for one in items):
        break_graph(f"{_IN_TORCH} it is given something other than tensors")
    return [one.realize() for one in items]


def _example(variable: Any) -> Any:
    return example_of(variable.as_proxy().node)


def _arguments(tx: Any) -> list[Any]:
    found = {id(_example(one)): one for one in tx.output.input_source_to_var.values() if one.is_tensor()}
    return [one for one in found.values() if _example(one).requires_grad]


def _arguments_behind(tx: Any, outputs: Sequence[Any]) -> tuple[list[Any], bool]:
    """Those that gradients would reach, and whether they would reach any other leaf."""
    if switch_off := state_of(tx.output, Replays).switch_off:  # a replay's tensors have the first block's history
        switch_off()
        tx.speculation_log.clear()
        raise exc.RestartAnalysis
    arguments = {autograd.node_of(_example(one)): one for one in _arguments(tx)}
    nodes = list(seen := {autograd.node_of(_example(one)) for one in outputs if _example(one).requires_grad})
    for node in nodes:
        earlier = set() if node in arguments else {one for one, _ in node.next_functions if one is not None}
        nodes += earlier - seen
        seen |= earlier
    makes_leaves = any(hasattr(node, "variable") for node in seen - arguments.keys())
    return [one for node, one in arguments.items() if node in seen], makes_leaves


def _require_leaf(tx: Any, argument: Any) -> None:
    if not (_real(tx, argument).is_leaf and _example(argument).is_leaf):
        break_graph(f"{_IN_TORCH} it goes on past the start of the graph")
    install_guard(AttrSource(argument.source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH))


def _require_no_hooks(tx: Any, argument: Any) -> None:
    if not autograd.has_no_hooks(_real(tx, argument)):
        break_graph(f"{_IN_TORCH} a tensor has a hook")
    install_guard(argument.source.make_guard(NO_HOOKS))


def NO_HOOKS(builder: Any, guard: Guard) -> None:
    """Builds the guard, for a trace that Dynamo dispatches."""
    builder.get_guard_manager(guard).add_lambda_guard(autograd.has_no_hooks, [f"{guard.name} has no hook"], None)


def _real(tx: Any, argument: Any) -> Any:
    if not is_guardable(argument.source):
        break_graph(f"{_IN_TORCH} it leads to a tensor that cannot be guarded")
    return value_at(tx.output, argument.source)
