"""Puts a step of SGD, Adam or AdamW in the graph, as one node for each parameter.

Dynamo breaks the graph around a step, and ties it to the addresses of the parameters and their state. Here those are
arguments like any other, and each setting is a number that may vary.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ctx_manager
from torch._dynamo.variables.builder import VariableBuilder
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.optimizer import Optimizer, _use_grad_for_differentiable

from lampwork.frontend.dynamo.fixes.hooks import around
from lampwork.support.pytorch.differences import READ_ATTRIBUTE
from lampwork.support.pytorch.patches import patched

_STEP = _use_grad_for_differentiable(print).__code__
"""What wraps the `step` of each of torch's optimizers, below its hooks."""


@contextlib.contextmanager
def optimizers_as_plain_objects() -> Iterator[None]:
    # Dynamo would warn that it ignores the profiler's label around a step.
    with around(VariableBuilder, "_wrap", _wrap), patched(ctx_manager, warning_once=lambda *_: None):
        yield


def substitute_for_step(callee: Any, args: Any) -> Callable[..., Any] | None:
    is_step = callee.get_code() is _STEP and len(args) == 1
    return step if is_step and isinstance(args[0].realize(), _OptimizerVariable) else None


def _wrap(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    """After a graph break the trace may start inside torch's own step, which Dynamo has its own ways with."""
    if type(value) not in (SGD, Adam, AdamW) or builder.tx.output.root_tx.f_globals.get("__name__", "").startswith(
        "torch."
    ):
        return original(builder, value)
    if not all(weight.is_cpu for group in value.param_groups for weight in group["params"]):
        return original(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    return builder.tx.output.side_effects.track_object_existing(value, _OptimizerVariable(value, source=builder.source))


class _OptimizerVariable(variables.UserDefinedObjectVariable):
    def read_attribute(self, tx: Any, name: str) -> Any:
        optimizer: Any = self.value
        if name == "zero_grad" and getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad:
            return variables.UserMethodVariable(zero_grad, self)
        if name == "step" and self.source and _is_wrapped_by_a_scheduler(optimizer):
            code = AttrSource(AttrSource(self.source, "step"), "__code__")
            install_guard(AttrSource(code, "co_filename").make_guard(GuardBuilder.CONSTANT_MATCH))
            return variables.UserMethodVariable(scheduled_step, self)
        return getattr(super(), READ_ATTRIBUTE)(tx, name)


setattr(_OptimizerVariable, READ_ATTRIBUTE, _OptimizerVariable.read_attribute)


def _is_wrapped_by_a_scheduler(optimizer: Optimizer) -> bool:
    """Dynamo traces nothing in the schedulers' file."""
    wrapper: Any = vars(optimizer).get("step")
    return getattr(wrapper, "__globals__", None) is vars(lr_scheduler) and wrapper.__wrapped__ is type(optimizer).step


# ---- what Dynamo traces


def zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                if weight.grad.requires_grad:
                    torch._dynamo.graph_break("A gradient with a history is zeroed in Python")
                weight.grad.zero_()


def scheduled_step(optimizer: Any, *args: Any, **keywords: Any) -> Any:
    optimizer._opt_called = True
    return type(optimizer).step(optimizer, *args, **keywords)


def step(optimizer: Any, closure: Any = None) -> None:
    with torch.no_grad():
        for group in optimizer.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            is_unusual = closure is not None or group["differentiable"] or group.get("capturable", False)
            if (
                is_unusual
                or hasattr(optimizer, "grad_scale")
                or any(one.is_complex() or one.grad.is_sparse for one in weights)
            ):
                torch._dynamo.graph_break("An optimizer with unusual settings takes torch's own step")
            (_step_sgd if type(optimizer) is SGD else _step_adam)(optimizer.state, group, weights)


def _number(value: Any) -> Tensor:
    return value.double().reshape(()) if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64) * value


def _step_sgd(states: Any, group: dict[str, Any], weights: list[Any]) -> None:
    rate, decay = _number(group["lr"]), _number(group["weight_decay"]) if group["weight_decay"] != 0 else None
    momentum = (_number(group["momentum"]), 1 - _number(group["dampening"])) if group["momentum"] != 0 else None
    for weight in weights:
        old = states[weight].get("momentum_buffer") if momentum is not None else None
        new = update_by_sgd(weight, weight.grad, old, rate, decay, momentum, group["nesterov"], group["maximize"])
        if momentum is not None and old is None:
            states[weight]["momentum_buffer"] = new


def _step_adam(states: Any, group: dict[str, Any], weights: list[Any]) -> None:
    numbers = [_number(one) for one in (group["lr"], *group["betas"], group["eps"])]
    decay = _number(group["weight_decay"]) if group["weight_decay"] != 0 else None
    names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
    is_wide = torch.get_default_dtype() == torch.float64 and not group["fused"]
    for weight in weights:
        state = states[weight]
        if len(state) == 0:
            state["step"] = torch.zeros((), dtype=torch.float64 if is_wide else torch.float32)
            for name in names:
                state[name] = torch.zeros_like(weight)
        moments = [state[name] for name in names]
        settings = numbers, decay, group["decoupled_weight_decay"], group["maximize"]
        update_by_adam(weight, weight.grad, state["step"], moments, *settings)


# ---- the nodes


def update_by_sgd(
    weight: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    rate: Tensor,
    decay: Tensor | None,
    momentum: tuple[Tensor, Tensor] | None,
    is_nesterov: bool,
    maximizes: bool,
) -> Tensor | None:
    """`momentum` has the shares of the old velocity and of the gradient. Returns the velocity, if it is the first."""
    grad, first = -grad if maximizes else grad, None
    grad = grad if decay is None else grad + weight * decay
    if momentum is not None:
        if velocity is None:
            velocity = first = grad.clone()
        else:
            velocity.copy_(velocity * momentum[0] + grad * momentum[1])
        grad = grad + velocity * momentum[0] if is_nesterov else velocity
    weight.sub_(grad * rate)
    return first


def update_by_adam(
    weight: Tensor,
    grad: Tensor,
    steps: Tensor,
    moments: list[Tensor],
    numbers: list[Tensor],
    decay: Tensor | None,
    is_decoupled: bool,
    maximizes: bool,
) -> None:
    (mean, squares, *largest), (rate, first, second, eps) = moments, numbers
    wide = torch.promote_types(weight.dtype, torch.float32)
    count, grad, start = steps.add_(1).double(), (-grad if maximizes else grad).to(wide), weight.to(wide)
    if decay is not None and is_decoupled:
        start = start * (1 - rate * decay)
    elif decay is not None:
        grad = grad + start * decay
    mean.copy_(mean + (grad - mean) * (1 - first))
    squares.copy_(squares.to(wide) * second + grad * grad * (1 - second))
    if largest:
        squares = largest[0].copy_(torch.maximum(largest[0], squares))
    spread = squares.to(wide).sqrt() / (1 - second**count).sqrt() + eps
    weight.copy_(start - mean / spread * (rate / (1 - first**count)))


torch.compiler.allow_in_graph([update_by_sgd, update_by_adam])
