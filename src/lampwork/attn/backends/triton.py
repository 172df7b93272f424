"""Lampwork's own GPU kernels, called from eager code: each kind of call is a graph of one operator, compiled once.

Lengths and strides are its symbols, so only another dtype, head count, dim or option compiles again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lampwork.attn.backends.base import NEWEST, AttentionBackend, Needs, Support
from lampwork.attn.problem import Problem, Upstream
from lampwork.ir import nodes
from lampwork.ir.aten_calls import AtenCall, Expansion, Ref
from lampwork.ir.indexing import dense_strides
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import Shape, Symbol
from lampwork.lowering.attention_operators import ATTENTION, ATTENTION_BACKWARD
from lampwork.runtime.executable import Run
from lampwork.support import config
from lampwork.support.errors import ToolchainError
from lampwork.targets.triton.abilities import LARGEST_ATTENTION_DIM
from lampwork.targets.triton.hardware import OLDEST_CAPABILITY, is_interpreting
from lampwork.targets.triton.tiles import power_of_two

_MOST_FIXED_QUERIES = 4
"""So few are a step of decoding, which has its own kernels."""
_USUAL_LENGTH = 4096
_VECTOR = 8


class Varying(NamedTuple):
    """A size that is a multiple of a number which each call gives."""

    name: str
    hint: int
    factor: int = 1


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | Varying, ...]
    strides: tuple[int | Varying, ...] | None
    """None if it is contiguous."""


class _Call:
    """Collects a call's arguments, and the description of them that decides its program."""

    def __init__(self, problem: Problem) -> None:
        self.numbers: dict[str, int] = {}
        self.tensors: list[Tensor] = []
        query, key, value, mask, *indices = problem[:8]
        (batch, queries, heads, dim), (pages, page_size, key_heads, value_dim) = query.shape, value.shape
        rows = batch if batch <= 1 else self.vary("batch", batch, min(power_of_two(batch), 64))
        tokens = queries if queries <= _MOST_FIXED_QUERIES else self.vary("queries", queries)
        self.leading, self.unit = (rows, tokens, heads), math.gcd(dim, value_dim, _VECTOR)
        is_paged = problem.block_table is not None
        keys = (self.vary("pages", pages), page_size) if is_paged else (rows, self.vary("keys", page_size))
        operands: list[Operand | None] = [self.vectors("q", query, (*self.leading, dim))]
        operands += (self.vectors(name, x, (*keys, key_heads, x.shape[3])) for name, x in (("k", key), ("v", value)))

        width = self.vary("width", indices[2].shape[1], 64) if is_paged else 0  # type: ignore[union-attr]
        all_keys = width._replace(factor=page_size) if isinstance(width, Varying) else keys[1]
        operands.append(None if mask is None else self.mask(mask, (rows, heads, tokens, all_keys)))
        count = rows if problem.query_offsets is None else self.vary("sequences", len(problem.query_offsets) - 1, 8)
        offsets = 0 if problem.query_offsets is None else self.vary("offsets", len(problem.query_offsets), 9)
        shapes = (offsets,), (offsets,), (count, width), (count,)
        operands += (self.dense(x, shape) for x, shape in zip(indices, shapes, strict=True))

        grid = [self.vary(f"side{n}", x, power_of_two(x)) if n % 5 == 0 else x for n, x in enumerate(problem.grid)]
        options = problem.factor, problem.softcap, problem.causal, tuple(problem.window), tuple(grid), "triton"
        self.described = (*operands, None, *options)

    def vary(self, name: str, number: int, hint: int = _USUAL_LENGTH, factor: int = 1) -> Varying:
        self.numbers[name] = number // factor
        return Varying(name, hint, factor)

    def dense(self, tensor: Tensor | None, shape: tuple[int | Varying, ...]) -> Operand | None:
        if tensor is None:
            return None
        self.tensors.append(tensor.contiguous())
        return Operand(tensor.dtype, shape, None)

    def vectors(self, name: str, tensor: Tensor, shape: tuple[int | Varying, ...]) -> Operand:
        """It is copied unless each of its vectors is dense and aligned."""
        if tensor.stride(3) != 1 or math.gcd(*tensor.stride()[:3]) % self.unit:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        self.tensors.append(tensor)
        strides = (self.vary(f"{name}{n}", tensor.stride(n), factor=self.unit) for n in range(3))
        return Operand(tensor.dtype, shape, (*strides, 1))

    def mask(self, mask: Tensor, scores: tuple[int | Varying, ...]) -> Operand:
        self.tensors.append(mask)
        shape = tuple(1 if size == 1 else whole for size, whole in zip(mask.shape, scores, strict=True))
        strides = (step if step <= 1 else self.vary(f"m{n}", step) for n, step in enumerate(mask.stride()))
        return Operand(mask.dtype, shape, tuple(strides))

    def run(self, described: tuple[Any, ...]) -> Any:
        return _program(described, tuple(self.numbers), self.tensors[0].device)(*self.numbers.values(), *self.tensors)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    call = _Call(problem)
    output, lse = call.run(call.described)
    return output, lse


def backward(upstream: Upstream, problem: Problem) -> Sequence[Tensor]:
    call, (output, lse, grad_output, grad_lse, to_mask) = _Call(problem), upstream
    later, call.tensors, shape = call.tensors, [], (*call.leading, output.shape[3])
    results = call.dense(output, shape), call.dense(lse, call.leading)
    grads = call.vectors("g", grad_output, shape), call.dense(grad_lse, call.leading)
    call.tensors += later
    return call.run((*results, *grads, to_mask, *call.described))  # type: ignore[no-any-return]


@functools.lru_cache(1024)
def _program(described: tuple[Any, ...], names: tuple[str, ...], device: torch.device) -> Run:
    from lampwork.compiler import Traced
    from lampwork.targets.triton.target import TritonTarget

    target = TritonTarget.on(device, config.resolve())
    lowered = Traced(_expansion(described, names, device)).lower(target)
    # The operator has checked the indices already.
    lowered.graph.nodes = [node for node in lowered.graph.nodes if not isinstance(node, nodes.Check)]
    return lowered.schedule(target).build().program


def _expansion(described: tuple[Any, ...], names: tuple[str, ...], device: torch.device) -> Expansion:
    expansion = Expansion(len(names) + sum(isinstance(one, Operand) for one in described))

    def convert(part: Any) -> Any:
        if isinstance(part, Varying):
            symbol = Symbol(f"n{names.index(part.name)}", 0, part.hint)
            expansion.symbols[symbol] = nodes.SymbolSource(names.index(part.name), "value")
            return symbol.expr * part.factor
        if not isinstance(part, Operand):
            return tuple(map(convert, part)) if isinstance(part, tuple) else part
        position, shape = len(names) + len(expansion.inputs), convert(part.shape)
        strides = dense_strides(shape) if part.strides is None else convert(part.strides)
        return expansion.inputs.setdefault(position, Ref(position, part.dtype, shape, strides, 0, device=device))

    arguments = convert(described)
    query, key, value, mask = arguments[-len(Problem._fields) :][:4]
    layouts: list[tuple[torch.dtype, Shape]]
    if is_forward := len(arguments) == len(Problem._fields):
        layouts = [(query.dtype, (*query.shape[:3], value.shape[3])), (torch.float32, query.shape[:3])]
    else:
        to_mask = arguments[Upstream._fields.index("to_mask")]
        layouts = [(one.dtype, one.shape) for one in (query, key, value)]
        layouts.append((mask.dtype, mask.shape) if to_mask else (query.dtype, (0,)))
    expansion.outputs = tuple(
        Ref(expansion.arguments + n, dtype, shape, dense_strides(shape), 0, device=device)
        for n, (dtype, shape) in enumerate(layouts)
    )
    expansion.whole_outputs = set(range(len(layouts)))
    expansion.calls.append(AtenCall(ATTENTION if is_forward else ATTENTION_BACKWARD, arguments, {}, expansion.outputs))
    return expansion


class _Support(Support):
    def refusal(self, needs: Needs) -> str | None:
        if needs.device.type == "cpu" and is_interpreting():
            return Support.refusal(dataclasses.replace(self, device_type="cpu", capabilities=None), needs)
        return super().refusal(needs)


def _obstacle() -> str | None:
    from lampwork.targets.triton.toolchain import triton_version

    try:
        triton_version()
    except ToolchainError as error:
        return str(error)
    return (
        None
        if is_interpreting() or (torch.cuda.is_available() and not torch.version.hip)
        else "torch sees no NVIDIA GPU"
    )


BACKEND = AttentionBackend(
    _Support(
        device_type="cuda",
        capabilities=range(OLDEST_CAPABILITY, NEWEST),
        dtypes=tuple(TUNED),
        smallest_dim=1,
        largest_dim=LARGEST_ATTENTION_DIM,
    ),
    forward,
    backward,
    _obstacle,
)
