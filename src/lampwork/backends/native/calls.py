"""What must happen around a program for a call to be like eager's. A graph pays only for the parts that it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lampwork.backends.native.program import symbol_reader
from lampwork.compat import aten
from lampwork.compat.aten_calls import Expansion
from lampwork.ir.sizes import Atom, evaluate
from lampwork.ops.lowering import Lowered

Run: TypeAlias = Callable[..., Sequence[Any]]


def guarded(run: Run, expansion: Expansion, lowered: Lowered, build_for_overlap: Callable[[], Run]) -> Run:
    if lowered.written:
        run = _writing(run, lowered.written, expansion, functools.cache(build_for_overlap))
    if expansion.detached_outputs:
        run = _detaching(run, expansion.detached_outputs)
    return _with_constants(run, tuple(expansion.constants.values())) if expansion.constants else run


def conforming(run: Run, expansion: Expansion, positions: Collection[int]) -> Run:
    """For arguments that no guard has seen: copies each that is not laid out as it was when traced."""
    readers = {symbol: symbol_reader(source) for symbol, source in expansion.symbols.items()}
    layouts = {position: ref.strides for position, ref in expansion.inputs.items() if position in positions}

    def call(*given: Any) -> Sequence[Any]:
        arguments = list(given)
        values: dict[Atom, int] = {symbol: read(given) for symbol, read in readers.items()}
        for position, layout in layouts.items():
            arguments[position] = laid_out(given[position], [evaluate(stride, values) for stride in layout])
        return run(*arguments)

    return call


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    axes = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if all(size == 1 or actual == wanted for size, actual, wanted in axes) and not aten.is_lazy(tensor):
        return tensor
    copy = aten.allocate(tensor.shape, strides, tensor.dtype)
    distinct = tuple(slice(None if wanted else 1) for _, _, wanted in axes)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy


def _with_constants(run: Run, constants: tuple[Tensor, ...]) -> Run:
    return lambda *arguments: run(*arguments, *constants)


def holding(run: Run, held: Sequence[Tensor], eager: Run) -> Run:
    """For tensors that are guarded by identity alone, which `Module.to` keeps while it replaces their memory."""

    def layouts() -> list[Any]:
        return [(tensor.dtype, tensor.is_cpu, tensor.shape, tensor.stride(), tensor.requires_grad) for tensor in held]

    traced = layouts()
    return lambda *arguments: run(*arguments, *held) if layouts() == traced else eager(*arguments)


def leaving_grad_mode(run: Run, enabled: bool | None) -> Run:
    def call(*arguments: Any) -> Sequence[Any]:
        outputs = run(*arguments)
        torch.set_grad_enabled(bool(enabled))
        return outputs

    return run if enabled is None else call


def _detaching(run: Run, places: set[int]) -> Run:
    return lambda *arguments: [x.detach() if place in places else x for place, x in enumerate(run(*arguments))]


def _writing(run: Run, written: set[int], expansion: Expansion, for_overlap: Callable[[], Run]) -> Run:
    """No guard says whether an argument that is written overlaps another, so each call looks."""
    tensors, versioned = list(expansion.all_inputs), expansion.versioned

    def call(*arguments: Any) -> Sequence[Any]:
        aten.note_writes([arguments[position] for position in versioned])
        return (for_overlap() if overlaps(arguments, tensors, written) else run)(*arguments)

    return call


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def overlaps(arguments: Sequence[Any], tensors: list[int], written: Collection[int]) -> bool:
    end_of_any = end_of_written = 0
    for start, end, position in sorted((*_byte_range(arguments[position]), position) for position in tensors):
        if start < end and start < (end_of_any if position in written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        end_of_written = max(end_of_written, end) if position in written else end_of_written
    return False
