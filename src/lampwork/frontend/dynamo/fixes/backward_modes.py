"""Has a custom `backward` follow the grad mode of the pass that runs it, as in eager.

Dynamo traces one with gradients off, and leaves out each switch that changes nothing then. Under `create_graph` the
first would drop its share of a second derivative, and the second would differentiate what the user had ruled out.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables import higher_order_ops
from torch._functorch.autograd_function import autograd_function_apply
from torch.autograd.function import once_differentiable

from lampwork.frontend.dynamo.fixes.hooks import around, break_graph
from lampwork.support.pytorch.autograd import differentiable_once

_ONCE_DIFFERENTIABLE = once_differentiable(len).__code__


class _Backward:
    def __init__(self, title: str) -> None:
        self.title, self.is_once_differentiable = title, False
        self._modes_before: dict[Any, fx.Node] = {}

    @contextlib.contextmanager
    def tracing(self, original: Callable[..., Any], tx: Any, enable: bool = True) -> Iterator[None]:
        """Only a `backward` is traced with gradients off."""
        if enable:
            with original(tx, enable):
                yield
            return
        with (
            torch.no_grad(),
            around(variables.GradModeVariable, "_call_func", self._switch),
            around(variables.TorchInGraphFunctionVariable, "call_function", self._call),
        ):
            yield

    def _switch(self, _: Any, variable: Any, tx: Any, values: Any) -> None:
        add = functools.partial(tx.output.create_node, "call_function", kwargs={})
        is_leaving = values is variable.initial_values
        if not is_leaving and variable not in self._modes_before:
            self._modes_before[variable] = add(torch.is_grad_enabled, args=())
        if not is_leaving or variable in self._modes_before:
            add(torch._C._set_grad_enabled, args=(self._modes_before.pop(variable) if is_leaving else values[0],))
        torch._C._set_grad_enabled(values[0])

    def _call(self, original: Callable[..., Any], function: Any, tx: Any, *arguments: Any) -> Any:
        if function.value is torch.is_grad_enabled:
            if tx.output.current_tx.f_code is not _ONCE_DIFFERENTIABLE:
                break_graph(f"{self.title} its backward asks whether gradients are on")
            self.is_once_differentiable = True
        return original(function, tx, *arguments)


@contextlib.contextmanager
def following_grad_mode(output: Any, title: str) -> Iterator[None]:
    """The block traces one call of an `autograd.Function`."""
    with around(higher_order_ops, "dynamo_enable_grad", (backward := _Backward(title)).tracing):
        yield
    if backward.is_once_differentiable:
        call = next(one for one in reversed(output.graph.nodes) if one.target is autograd_function_apply)
        _differentiate_once(*(output.nn_modules[one.target] for one in call.args[:2]))


def _differentiate_once(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    results: Any = forward.graph.output_node().args[0]
    graph, end = backward.graph, backward.graph.output_node()
    incoming = graph.find_nodes(op="placeholder")[: len(results[0])]
    with graph.inserting_before(end):
        end.args = fx.map_arg(end.args, lambda grad: graph.call_function(differentiable_once, (grad, *incoming)))
    backward.recompile()
