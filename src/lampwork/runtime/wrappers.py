"""What must happen around a program for a call to be like eager's. A graph pays only for the parts that it needs.

Each part is data around another `run`, so that the whole can be stored, or rebuilt around a recording.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lampwork.ir.aten_calls import Expansion, Ref
from lampwork.ir.nodes import SymbolSource
from lampwork.ir.sizes import Atom, Symbol, evaluate
from lampwork.runtime.actions import gatherer, require_as_traced, symbol_reader
from lampwork.runtime.executable import NeedsTracing, Run
from lampwork.runtime.overlap import OverlapCheck, OverlappingOperands, overlaps_in_part
from lampwork.runtime.program import Program
from lampwork.support.pytorch import aten, subclasses

_REMEMBERED_SIZES = 64


@dataclass(eq=False)
class Wrapper:
    run: Run


def writes_to_arguments(run: Run) -> bool:
    return isinstance(run, Writing) or (isinstance(run, Wrapper) and writes_to_arguments(run.run))


def rewrapped(run: Run, replace: Callable[[Program], Run]) -> Run:
    """The same wrappers around something else, if a program is at the heart of them."""
    if isinstance(run, Wrapper):
        return dataclasses.replace(run, run=rewrapped(run.run, replace))
    return replace(run) if isinstance(run, Program) else run


def guarded(run: Run, expansion: Expansion, written: set[int], for_overlap: Deferred) -> Run:
    if written:
        tensors, symbols = tuple(expansion.all_inputs), tuple(expansion.symbols.values())
        versioned, combined = tuple(expansion.versioned), tuple(sorted(expansion.combined))
        run = Writing(run, tensors, symbols, frozenset(written), versioned, for_overlap, combined)
    if expansion.detached_outputs:
        run = Detaching(run, frozenset(expansion.detached_outputs))
    return WithConstants(run, tuple(expansion.constants.values())) if expansion.constants else run


@dataclass(eq=False)
class Conforming(Wrapper):
    """Copies each argument that is not laid out as it was when traced. No guard has seen these arguments."""

    symbols: dict[Symbol, SymbolSource]
    expected: dict[int, Ref]
    written: frozenset[int] = frozenset()

    @classmethod
    def of(cls, run: Run, expansion: Expansion, positions: Collection[int], written: Collection[int]) -> Run:
        expected = {position: ref for position, ref in expansion.inputs.items() if position in positions}
        return cls(run, expansion.symbols, expected, frozenset(written)) if expected else run

    def __post_init__(self) -> None:
        self._readers = [symbol_reader(source) for source in self.symbols.values()]
        self._layouts = functools.lru_cache(_REMEMBERED_SIZES)(functools.partial(_layouts, self.symbols, self.expected))

    def __call__(self, *given: Any) -> Sequence[Any]:
        copies = {}
        for position, dtype, shape, strides in self._layouts(*[read(given) for read in self._readers]):
            tensor = given[position]
            if tensor.stride() != strides or tensor.shape != shape or tensor.dtype != dtype or aten.is_lazy(tensor):
                require_as_traced(tensor, dtype, shape, "an operator")
                copies[position] = laid_out(tensor, strides)
        if not copies:
            return self.run(*given)
        outputs = self.run(*(copies.get(position, argument) for position, argument in enumerate(given)))
        for position in self.written.intersection(copies):
            given[position].copy_(copies[position])
        return outputs


def _layouts(symbols: Collection[Symbol], expected: dict[int, Ref], *numbers: int) -> list[tuple[Any, ...]]:
    values: dict[Atom, int] = dict(zip(symbols, numbers, strict=True))
    return [
        (position, ref.dtype, *(tuple(evaluate(size, values) for size in sizes) for sizes in (ref.shape, ref.strides)))
        for position, ref in expected.items()
    ]


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    axes = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if all(size == 1 or actual == wanted for size, actual, wanted in axes) and not aten.is_lazy(tensor):
        return tensor
    copy = aten.allocate(tensor.shape, strides, tensor.dtype, tensor.device)
    distinct = tuple(slice(None if wanted else 1) for _, _, wanted in axes)
    copy[distinct].copy_(tensor[distinct])
    return copy


@dataclass(eq=False)
class WithConstants(Wrapper):
    constants: tuple[Tensor, ...]

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return self.run(*arguments, *self.constants)


def holding(run: Run, held: Sequence[Tensor], eager: Run) -> Run:
    """Passes tensors that are guarded only by identity. `Module.to` may change their layout, and then torch runs."""

    def layouts() -> list[Any]:
        return [(tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad) for tensor in held]

    traced = layouts()
    return lambda *arguments: run(*arguments, *held) if layouts() == traced else eager(*arguments)


@dataclass(eq=False)
class Unwrapping(Wrapper):
    """Passes the inner tensors of wrapper subclasses, and wraps the results that are such."""

    arguments: tuple[tuple[int, str], ...]
    outputs: tuple[Tensor | None, ...]

    def __post_init__(self) -> None:
        self._getters = [(position, operator.attrgetter(path) if path else None) for position, path in self.arguments]

    def __call__(self, *given: Any) -> Sequence[Any]:
        results = iter(self.run(*(get(given[n]) if get else given[n] for n, get in self._getters)))
        return [next(results) if like is None else subclasses.wrapped_like(like, results) for like in self.outputs]


@dataclass(eq=False)
class LeavingGradMode(Wrapper):
    enabled: bool

    @classmethod
    def of(cls, run: Run, expansion: Expansion) -> Run:
        return run if expansion.grad_mode is None else cls(run, expansion.grad_mode)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        outputs = self.run(*arguments)
        torch.set_grad_enabled(self.enabled)
        return outputs


@dataclass(eq=False)
class Detaching(Wrapper):
    places: frozenset[int]

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return [x.detach() if place in self.places else x for place, x in enumerate(self.run(*arguments))]


@dataclass(eq=False)
class Deferred:
    """A program that is built when it is first needed. Once stored, it can no longer be."""

    build: Callable[[], Run] | None = field(default=None, metadata={"stored": False})
    built: Run | None = None

    def get(self) -> Run:
        if self.built is None:
            if self.build is None:
                raise NeedsTracing("an argument that is written overlaps another")
            self.built, self.build = self.build(), None
        return self.built


@dataclass(eq=False)
class Writing(Wrapper):
    """No guard says whether an argument that is written overlaps another, so each call looks."""

    tensors: tuple[int, ...]
    symbols: tuple[SymbolSource, ...]
    written: frozenset[int]
    versioned: tuple[int, ...]
    for_overlap: Deferred
    combined: tuple[tuple[int, int], ...] = ()
    """Pairs of arguments of which one operator writes the first and reads the second."""

    def __post_init__(self) -> None:
        self._overlap = OverlapCheck(self.tensors, self.written, self.symbols)
        self._versioned = gatherer(self.versioned)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        run = self.run
        if self._overlap.finds_any(arguments):
            if any(overlaps_in_part(arguments[target], arguments[source]) for target, source in self.combined):
                raise OverlappingOperands("an operator writes to an argument that overlaps another of its operands")
            run = self.for_overlap.get()
        aten.note_writes(self._versioned(arguments))
        return run(*arguments)


@dataclass(eq=False)
class Unstorable(Wrapper):
    """Marks what cannot be stored, and says why."""

    reason: str

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return self.run(*arguments)
