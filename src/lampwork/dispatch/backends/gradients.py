"""Ties a forward program and its backward programs into torch's autograd, as one node for each part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.frontend.autodiff.tracing import Alias, Differentiated, Endpoint, Part
from lampwork.runtime.executable import Run
from lampwork.runtime.overlap import overlaps
from lampwork.runtime.wrappers import laid_out
from lampwork.support.errors import UnsupportedError
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.state import opaque_to_dynamo


class Differentiable:
    def __init__(
        self,
        traced: Differentiated,
        forward: Run,
        backward: Callable[[tuple[int, ...]], Run],
        written: set[int],
        eager: Run,
    ) -> None:
        self.traced, self.forward, self.backward, self.written, self.eager = traced, forward, backward, written, eager
        inputs = traced.forward.inputs
        self.tensors = list(inputs)
        self.rewrites = {root: position for position, root in traced.rewritten.items()}
        rewritten = {inputs[position].storage for position in traced.rewritten}
        self.saves_a_copy = [ref.storage in rewritten for ref in traced.saved]
        """Giving an argument its new history counts as a write, after which autograd would refuse to unpack it."""

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        traced = self.traced
        if self.written and traced.roots and overlaps(arguments, self.tensors, self.written):
            return self.eager(*arguments)  # gradients then flow between arguments, by ways that no trace has seen
        with torch.enable_grad():
            return self._tie(arguments, self.forward(*arguments))

    def _tie(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        traced = self.traced
        tied = {Endpoint("argument", position): Alias.apply(arguments[position]) for position in traced.rewritten}  # type: ignore[no-untyped-call]

        def find(link: Endpoint) -> Any:
            if link not in tied:
                tied[link] = arguments[link.number] if link.source == "argument" else output(link.number)
            return tied[link]

        def output(place: int) -> Any:
            if (route := traced.routes[place]) is None:
                return results[place]
            base = arguments[route.number] if route.source == "argument" else tied[Endpoint("root", route.number)]
            view = results[place]
            return base.as_strided(view.shape, view.stride(), view.storage_offset()) if route.is_view else base

        for part in traced.parts:
            roots = _Node.apply(self, part, results, *map(find, part.inputs))  # type: ignore[no-untyped-call]
            for number, root in zip(part.roots, roots, strict=True):
                if (position := self.rewrites.get(number)) is not None:
                    root = arguments[position].copy_(root)  # of memory onto itself: only the history moves
                tied[Endpoint("root", number)] = root
        return [find(Endpoint("output", place)) for place in range(len(traced.routes))]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Differentiable, part: Part, results: Sequence[Any], *_: Tensor) -> Any:
        first_root = len(owner.traced.routes)
        first_saved = first_root + owner.traced.roots
        saved = [
            (_copy(results[first_saved + n]) if owner.saves_a_copy[n] else results[first_saved + n]) for n in part.saved
        ]
        context.save_for_backward(*saved)
        # A hook need only give back the same values.
        context.strides = [tensor.stride() for tensor in saved] if aten.saved_tensor_hooks() else None
        context.programs, context.roots, context.saves = owner.backward, part.roots, bool(saved)
        context.sizes = results[first_saved + len(owner.traced.saved) :]
        context.set_materialize_grads(False)
        return tuple(results[first_root + root].detach() for root in part.roots)

    @staticmethod
    @opaque_to_dynamo
    def backward(context: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "create_graph=True asks for a second derivative, which compiled code does not give; "
                "call the original function or module for this step"
            )
        given = {root: _plain(grad) for root, grad in zip(context.roots, grads, strict=True) if grad is not None}
        if not given:
            return (None,) * len(context.needs_input_grad)
        saved = context.saved_tensors if context.saves else ()  # like eager's, a node that saves nothing can run again
        saved = map(laid_out, saved, context.strides) if context.strides else saved
        return None, None, None, *context.programs(tuple(given))(*saved, *context.sizes, *given.values())


def _plain(grad: Tensor) -> Tensor:
    grad = grad if grad.layout == torch.strided else grad.to_dense()
    if not aten.has_memory(grad):
        raise UnsupportedError(
            "compiled code takes no batched gradients, as from vectorize=True or is_grads_batched=True; "
            "call the original function or module for this step"
        )
    return grad


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
