"""Ties a forward program and its backward programs into torch's autograd, as one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.backends.native.calls import Run, overlaps
from lampwork.compat.autograd import Differentiated
from lampwork.errors import UnsupportedError


class Differentiable:
    def __init__(
        self,
        traced: Differentiated,
        forward: Run,
        backward: Callable[[tuple[bool, ...]], Run],
        written: set[int],
        eager: Run,
    ) -> None:
        self.traced, self.forward, self.backward, self.written, self.eager = traced, forward, backward, written, eager
        inputs = traced.forward.inputs
        self.tensors = list(inputs)
        rewritten = {inputs[position].storage for position in traced.rewritten}
        self.saves_a_copy = [ref.storage in rewritten for ref in traced.saved]
        """Giving an argument its new history counts as a write, after which autograd would refuse to unpack it."""

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        traced = self.traced
        if self.written and traced.carriers and overlaps(arguments, self.tensors, self.written):
            return self.eager(*arguments)  # gradients then flow between arguments, by ways that no trace has seen
        outputs: list[Any] = []
        with torch.enable_grad():
            carriers = _Node.apply(self, arguments, outputs, *map(arguments.__getitem__, traced.differentiable))
            for position, carrier in traced.rewritten.items():
                arguments[position].copy_(carriers[carrier])  # of memory onto itself: only the history moves
            for place, (output, route) in enumerate(zip(outputs, traced.routes, strict=True)):
                if route is None:
                    outputs[place] = output.detach() if isinstance(output, Tensor) else output
                    continue
                base = (arguments if route.source == "argument" else carriers)[route.number]
                outputs[place] = (
                    base.as_strided(output.shape, output.stride(), output.storage_offset()) if route.is_view else base
                )
        return outputs


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Differentiable, arguments: Sequence[Any], outputs: list[Any], *_: Tensor) -> Any:
        traced, results = owner.traced, owner.forward(*arguments)
        first_carrier = len(traced.routes)
        first_saved = first_carrier + traced.carriers
        first_size = first_saved + len(traced.saved)
        outputs += results[:first_carrier]
        saved = zip(results[first_saved:first_size], owner.saves_a_copy, strict=True)
        context.save_for_backward(*(_copy(tensor) if copies else tensor for tensor, copies in saved))
        context.programs, context.sizes = owner.backward, results[first_size:]
        context.set_materialize_grads(False)
        return tuple(carrier.detach() for carrier in results[first_carrier:first_saved])

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "create_graph=True asks for a second derivative, which compiled code does not give; "
                "call the original function or module for this step"
            )
        if not (given := [grad for grad in grads if grad is not None]):
            return (None,) * len(context.needs_input_grad)
        run = context.programs(tuple(grad is not None for grad in grads))
        return None, None, None, *run(*context.saved_tensors, *context.sizes, *given)


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
