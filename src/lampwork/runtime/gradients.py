"""Ties a forward program and its backward programs into torch's autograd, as one node for each part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lampwork.runtime.executable import NeedsTracing, Run
from lampwork.runtime.overlap import overlaps
from lampwork.runtime.wrappers import laid_out
from lampwork.support.errors import UnsupportedError
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.state import opaque_to_dynamo


@dataclass(frozen=True)
class Route:
    """Says which tensor an output takes its autograd history from."""

    source: Literal["argument", "root"]
    number: int
    is_view: bool = False


@dataclass(frozen=True)
class Endpoint:
    """Where a part's gradients go: to an argument with the history that it came with, an output or a root."""

    source: Literal["argument", "output", "root"]
    number: int


@dataclass(frozen=True)
class Junction:
    """How one part is joined to autograd's graph."""

    roots: list[int]
    inputs: list[Endpoint]
    saved: list[int]


@dataclass(eq=False)
class Backward:
    """A program for each set of a part's roots that may have gradients. Each is built when it is first needed."""

    built: dict[tuple[int, ...], Run] = field(default_factory=dict)
    build: Callable[[tuple[int, ...]], Run] | None = field(default=None, metadata={"stored": False})

    def __call__(self, present: tuple[int, ...]) -> Run:
        if present not in self.built:
            assert self.build is not None, "only a graph that has all its backward programs is stored"
            self.built[present] = self.build(present)
        return self.built[present]


class Alias(torch.autograd.Function):
    """The same memory, as a tensor that is no leaf and no view, so that either may be written and keep its history."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad


@dataclass(eq=False)
class Differentiable:
    """Most of its fields are those of `Differentiated`, which describes them."""

    forward: Run
    backward: Backward
    routes: list[Route | None]
    roots: int
    parts: list[Junction]
    rewritten: dict[int, int]
    saves_a_copy: list[bool]
    """For each saved tensor, whether it is an argument that gets a new history. Autograd takes that for a write."""
    tensors: list[int]
    written: frozenset[int]
    eager: Run | None = field(default=None, metadata={"stored": False})

    def __post_init__(self) -> None:
        self.rewrites = {root: position for position, root in self.rewritten.items()}

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if self.written and self.roots and overlaps(arguments, self.tensors, self.written):
            # Gradients then flow between arguments, by ways that no trace has seen.
            if self.eager is None:
                raise NeedsTracing("an argument that is written overlaps another")
            return self.eager(*arguments)
        with torch.enable_grad():
            return self._tie(arguments, self.forward(*arguments))

    def _tie(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        tied = {Endpoint("argument", position): Alias.apply(arguments[position]) for position in self.rewritten}  # type: ignore[no-untyped-call]

        def find(link: Endpoint) -> Any:
            if link not in tied:
                tied[link] = arguments[link.number] if link.source == "argument" else output(link.number)
            return tied[link]

        def output(place: int) -> Any:
            if (route := self.routes[place]) is None:
                return results[place]
            base = arguments[route.number] if route.source == "argument" else tied[Endpoint("root", route.number)]
            view = results[place]
            return base.as_strided(view.shape, view.stride(), view.storage_offset()) if route.is_view else base

        for part in self.parts:
            roots = _Node.apply(self, part, results, *map(find, part.inputs))  # type: ignore[no-untyped-call]
            for number, root in zip(part.roots, roots, strict=True):
                if (position := self.rewrites.get(number)) is not None:
                    root = arguments[position].copy_(root)  # of memory onto itself: only the history moves
                tied[Endpoint("root", number)] = root
        return [find(Endpoint("output", place)) for place in range(len(self.routes))]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Differentiable, part: Junction, results: Sequence[Any], *_: Tensor) -> Any:
        first_root = len(owner.routes)
        first_saved = first_root + owner.roots
        saved = [
            (_copy(results[first_saved + n]) if owner.saves_a_copy[n] else results[first_saved + n]) for n in part.saved
        ]
        context.save_for_backward(*saved)
        # A hook need only give back the same values.
        context.strides = [tensor.stride() for tensor in saved] if aten.saved_tensor_hooks() else None
        context.programs, context.roots, context.saves = owner.backward, part.roots, bool(saved)
        context.sizes = results[first_saved + len(owner.saves_a_copy) :]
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
