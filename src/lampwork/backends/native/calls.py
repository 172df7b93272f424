"""What must happen around a program for a call to be like eager's. A graph pays only for the parts that it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lampwork.compat import aten
from lampwork.compat.aten_calls import Expansion
from lampwork.ir import nodes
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


def _with_constants(run: Run, constants: tuple[Tensor, ...]) -> Run:
    return lambda *arguments: run(*arguments, *constants)


def _leaving_grad_mode(run: Run, enabled: bool) -> Run:
    def call(*arguments: Any) -> Sequence[Any]:
        outputs = run(*arguments)
        torch.set_grad_enabled(enabled)
        return outputs

    return call


def _writing(run: Run, written: list[int], tensors: list[int], for_overlap: Callable[[], Run]) -> Run:
    """No guard says whether an argument that is written overlaps another, so each call looks."""
    is_written = set(written)

    def call(*arguments: Any) -> Sequence[Any]:
        aten.note_writes([arguments[position] for position in written])
        ranges = sorted((*_byte_range(arguments[position]), position in is_written) for position in tensors)
        return (for_overlap() if _any_write_overlaps(ranges) else run)(*arguments)

    return call


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _any_write_overlaps(ranges: list[tuple[int, int, bool]]) -> bool:
    reached = written = 0
    for start, end, is_written in ranges:
        if start < end and start < (reached if is_written else written):
            return True
        reached, written = max(reached, end), max(written, end) if is_written else written
    return False
