"""What torch's autograd engine is doing, and is about to do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def is_plain_backward() -> bool:
    """Whether the pass under way gives every leaf its gradient, and nothing looks at the gradients on their way."""
    return bool(torch.autograd._is_checkpoint_valid()) and not torch.is_anomaly_enabled()


def wants_gradient(node: Any) -> bool:
    """Whether the pass under way has any use for a gradient that is sent to a node."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf whose gradient `torch.autograd.grad` will return
        return True


def node_of(tensor: Tensor) -> Any:
    """The node that a gradient of it goes to."""
    return get_gradient_edge(tensor).node


def has_no_hooks(value: Any) -> bool:
    """As a guard, which may meet any value."""
    return not (isinstance(value, Tensor) and value.requires_grad and (value.retains_grad or has_hooks(value)))


def has_hooks(leaf: Tensor) -> bool:
    """Whether any Python waits for its gradient. The hooks of a node can be found only by adding one."""
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return True
    node, counts = node_of(leaf), []
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            counts.append(len(handle.hooks_dict_ref() or ()))
    return max(counts) > 1


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, grad: Tensor, *_: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> None:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")


def differentiable_once(grad: Any, *incoming: Any) -> Any:
    """What `once_differentiable` makes of a gradient that was computed from the `incoming` ones."""
    tracked = [one for one in incoming if isinstance(one, Tensor) and one.requires_grad]
    if isinstance(grad, Tensor) and tracked and torch.is_grad_enabled():
        return _Undifferentiable.apply(grad, *tracked)  # type: ignore[no-untyped-call]
    return grad
