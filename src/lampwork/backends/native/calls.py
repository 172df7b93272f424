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
from lampwork.ir import nodes
from lampwork.ir.sizes import Atom, evaluate
from lampwork.ops.lowering import Lowered

Run: TypeAlias = Callable[..., Sequence[Any]]


def guarded(run: Run, expansion: Expansion, lowered: Lowered, build_for_overlap: Callable[[], Run]) -> Run:
    if lowered.written:
        run = _writing(run, lowered.written, list(expansion.inputs), functools.cache(build_for_overlap))
    if any(isinstance(node, nodes.HostCall) for node in lowered.graph.nodes):
        run = aten.as_expanded()(run)
    if expansion.constants:
        run = _with_constants(run, tuple(expansion.constants))
    if expansion.grad_mode is not None:
        run = _leaving_grad_mode(run, expansion.grad_mode)
    return run


def conforming(run: Run, expansion: Expansion) -> Run:
    """For a graph whose arguments no guard has seen: copies each that is not laid out as it was when traced."""
    readers = {symbol: symbol_reader(source) for symbol, source in expansion.symbols.items()}
    arguments_end = max(expansion.inputs, default=-1) + 1 - len(expansion.constants)
    layouts = {position: ref.strides for position, ref in expansion.inputs.items() if position < arguments_end}

    def call(*given: Any) -> Sequence[Any]:
        arguments = list(given)
        values: dict[Atom, int] = {symbol: read(given) for symbol, read in readers.items()}
        for position, layout in layouts.items():
            tensor = given[position]
            strides = tuple(evaluate(stride, values) for stride in layout) if values else layout
            if tensor.stride() != strides:
                arguments[position] = _laid_out(tensor, strides)
        return run(*arguments)

    return call


def _laid_out(tensor: Tensor, strides: Any) -> Tensor:
    axes = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if all(size == 1 or actual == wanted for size, actual, wanted in axes):
        return tensor
    copy = aten.allocate(tensor.shape, strides, tensor.dtype)
    distinct = tuple(slice(None if wanted else 1) for _, _, wanted in axes)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy


def avoiding_overlap(run: Run, written: set[int], otherwise: Run) -> Run:
    def call(*arguments: Any) -> Sequence[Any]:
        tensors = [position for position, argument in enumerate(arguments) if isinstance(argument, Tensor)]
        return (otherwise if _overlaps(arguments, tensors, written) else run)(*arguments)

    return call if written else run


def _with_constants(run: Run, constants: tuple[Tensor, ...]) -> Run:
    return lambda *arguments: run(*arguments, *constants)


def _leaving_grad_mode(run: Run, enabled: bool) -> Run:
    def call(*arguments: Any) -> Sequence[Any]:
        outputs = run(*arguments)
        torch.set_grad_enabled(enabled)
        return outputs

    return call


def _writing(run: Run, written: set[int], tensors: list[int], for_overlap: Callable[[], Run]) -> Run:
    """No guard says whether an argument that is written overlaps another, so each call looks."""

    def call(*arguments: Any) -> Sequence[Any]:
        aten.note_writes([arguments[position] for position in written])
        return (for_overlap() if _overlaps(arguments, tensors, written) else run)(*arguments)

    return call


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _overlaps(arguments: Sequence[Any], tensors: list[int], written: Collection[int]) -> bool:
    end_of_any = end_of_written = 0
    for start, end, position in sorted((*_byte_range(arguments[position]), position) for position in tensors):
        if start < end and start < (end_of_any if position in written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        end_of_written = max(end_of_written, end) if position in written else end_of_written
    return False
