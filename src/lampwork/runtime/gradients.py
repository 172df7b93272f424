"""Ties a forward program and its backward programs into torch's autograd, as one node for each part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lampwork.runtime import heap
from lampwork.runtime.accumulation import receiving
from lampwork.runtime.batched_gradients import for_each_row
from lampwork.runtime.executable import NeedsTracing, Run
from lampwork.runtime.overlap import overlaps
from lampwork.runtime.wrappers import laid_out
from lampwork.support.pytorch import aten, autograd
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


class GraphRequest(NamedTuple):
    """A backward pass of one part, under `create_graph`."""

    present: tuple[int, ...]
    tracked: tuple[bool, ...]
    """Whether each of those roots' gradients has a history."""
    wanted: tuple[bool, ...]
    """Whether the gradient of each of the part's inputs will be used."""


@dataclass(frozen=True)
class StoredGraph:
    """`frontend/autodiff/stored_graphs.py` writes and reads it."""

    nodes: bytes = field(repr=False)
    arguments: tuple[Any, ...]
    modes: tuple[Any, ...]
    fingerprint: str
    backend: str


Builder: TypeAlias = Callable[[tuple[int, ...] | GraphRequest], Run]


@dataclass(eq=False)
class Backward:
    """A program for each set of a part's roots that may have gradients, and for each request for a graph.

    Each is built when it is first needed. One that was loaded must trace its graph again for that.
    """

    built: dict[tuple[Any, ...], Run] = field(default_factory=dict)
    graph: StoredGraph | None = None
    build: Builder | None = field(default=None, metadata={"stored": False})

    retrace: ClassVar[Callable[[StoredGraph], Builder]]
    """The backends provide it."""

    def __call__(self, key: tuple[int, ...] | GraphRequest) -> Run:
        if key not in self.built:
            if self.build is None:
                assert self.graph is not None, "it is not stored without its graph"
                self.build = Backward.retrace(self.graph)
            self.built[key] = self.build(key)
        return self.built[key]


class Alias(torch.autograd.Function):
    """The same memory, as a tensor that is no leaf and no view, so that either may be written and keep its history."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad

    @classmethod
    def of(cls, tensor: Tensor) -> Tensor:
        return cls.apply(tensor)  # type: ignore[no-untyped-call, no-any-return]


class _History(Alias):
    """A tensor's history without its memory. A second derivative is sent there."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return leaf.new_empty_strided(leaf.shape, (0,) * leaf.dim())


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
        self._heap = heap.shared()  # it lasts while any graph holds it

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if self.written and self.roots and overlaps(arguments, self.tensors, self.written):
            # Gradients then flow between arguments, by ways that no trace has seen.
            if self.eager is None:
                raise NeedsTracing("an argument that is written overlaps another")
            return self.eager(*arguments)
        with torch.enable_grad():
            return self._tie(arguments, self.forward(*arguments))

    def _tie(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        tied = {Endpoint("argument", position): Alias.of(arguments[position]) for position in self.rewritten}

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
            inputs = list(map(find, part.inputs))
            histories = [one if one.is_leaf else _History.of(one) for one in inputs]
            roots = _Node.apply(self, part, results, histories, *inputs)  # type: ignore[no-untyped-call]
            for number, root in zip(part.roots, roots, strict=True):
                if (position := self.rewrites.get(number)) is not None:
                    root = arguments[position].copy_(root)  # of memory onto itself: only the history moves
                tied[Endpoint("root", number)] = root
        return [find(Endpoint("output", place)) for place in range(len(self.routes))]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, owner: Differentiable, part: Junction, results: Sequence[Any], histories: Any, *_: Tensor
    ) -> Any:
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
        context.histories = histories
        context.set_materialize_grads(False)
        return tuple(results[first_root + root].detach() for root in part.roots)

    @staticmethod
    @opaque_to_dynamo
    def backward(context: Any, *grads: Tensor | None) -> Any:
        given = {root: _plain(grad) for root, grad in zip(context.roots, grads, strict=True) if grad is not None}
        if not given:
            return (None,) * len(context.needs_input_grad)
        present, run = tuple(given), _with_graph if torch.is_grad_enabled() else _without_graph
        if all(map(aten.has_memory, given.values())):
            return None, None, None, None, *run(context, present, list(given.values()), is_only_run=True)
        rows = for_each_row(lambda *row: run(context, present, row, is_only_run=False), list(given.values()))
        return None, None, None, None, *rows


def _saved(context: Any) -> list[Tensor]:
    """Each is an alias, so that the program can let go of it."""
    saved = context.saved_tensors if context.saves else ()  # like eager's, a node that saves nothing can run again
    return [one.detach() for one in (map(laid_out, saved, context.strides) if context.strides else saved)]


def _without_graph(context: Any, present: tuple[int, ...], grads: Sequence[Tensor], is_only_run: bool) -> list[Any]:
    program, saved = context.programs(present), _saved(context)
    if is_only_run and saved:
        context.maybe_clear_saved_tensors()
    may_accumulate = is_only_run and autograd.is_plain_backward()
    run = functools.partial(program, *saved, *context.sizes, *grads)
    return receiving(run, context.histories, [*saved, *grads], may_accumulate)


def _with_graph(context: Any, present: tuple[int, ...], grads: Sequence[Tensor], is_only_run: bool) -> list[Any]:
    del is_only_run  # a graph keeps all that was saved
    wanted = tuple(autograd.wants_gradient(node) for node, _ in context.next_functions)
    program = context.programs(GraphRequest(present, tuple(grad.requires_grad for grad in grads), wanted))
    return list(program(*_saved(context), *context.sizes, *grads, *context.histories))


def _plain(grad: Tensor) -> Tensor:
    return grad if grad.layout == torch.strided else grad.to_dense()


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
