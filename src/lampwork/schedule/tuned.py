"""Launches of the hand-written kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.ir import kernel, nodes
from lampwork.ir.formats import LINE
from lampwork.ir.kernel import Launch, Loops, Strided
from lampwork.ir.nodes import Value
from lampwork.ir.pages import PAGE
from lampwork.ir.sizes import Size, minimum, product
from lampwork.ir.views import layout_of_view
from lampwork.schedule.writes import Writes

_WORK_OF_A_KEY = 200
_WORK_OF_A_PRODUCT = 2
_WORK_OF_A_FREQUENCY = 64
_WORK_OF_A_WEIGHT = 16
_MOST_STEPS_FROM_A_LAYER = 12


class Operands:
    """Numbers the buffers of one launch."""

    def __init__(self, in_place: dict[Value, Value], writes: Writes) -> None:
        self.in_place, self.writes = in_place, writes
        self.buffers: list[Value] = []

    def buffer(self, value: Value) -> int:
        if (owner := self.writes.owner(value)) not in self.buffers:
            self.buffers.append(owner)
        return self.buffers.index(owner)

    def strided(self, operand: Value) -> Strided:
        source = self.in_place[operand]
        layout = (operand.strides, 0) if source is operand else layout_of_view(operand)
        assert layout is not None
        return Strided(self.buffer(source), operand.dtype, operand.shape, *layout, isinstance(operand.node, nodes.Pack))

    def named(self, names: Sequence[str], values: Sequence[Value]) -> tuple[tuple[str, int], ...]:
        """The buffers of dense operands. Optional ones come last, so there may be more names than values."""
        return tuple(zip(names, map(self.buffer, values), strict=False))


def product_kernel(node: nodes.Product, operands: Operands) -> tuple[Callable[[Loops], kernel.Product], Size]:
    """What makes the kernel from its epilogue, and the work of its products."""
    work = node.result.elements * _WORK_OF_A_PRODUCT
    if isinstance(node, nodes.QuantizedProduct):
        one, rows = (1, 1, 1), (1, 1, node.result.shape[0])
        windows = node.windows or nodes.Windows(1, rows, rows, one, one, (0, 0, 0), one)
        buffers = operands.named(("rounded", "packed", "scaling"), node.operands)
        work = work * node.layout.channels * node.layout.taps
        offset = 0 if node.expert is None else node.expert * (node.factor.bytes - LINE)
        return functools.partial(kernel.QuantizedProduct, node.factor, windows, buffers, offset), work
    first, second = map(operands.strided, node.operands)
    if isinstance(node, nodes.Matmul):
        return functools.partial(kernel.Matmul, first, second), work * first.shape[3]
    geometry = (node.result.shape[2:], node.stride, node.padding, node.dilation, node.groups, node.has_channels_last)
    return functools.partial(kernel.Convolution, first, second, *geometry), work * product(second.shape[1:])


def pack(node: nodes.Pack, operands: Operands) -> Launch:
    fused = kernel.Pack(operands.strided(node.operands[0]))
    return Launch(fused, (*operands.buffers, node.result), node.results, node.result.elements, node.origin)


def quantize(node: nodes.Quantize, operands: Operands) -> Launch:
    weight = operands.strided(node.operands[0])
    fused = kernel.Quantize(
        node.layout, weight, operands.named(("packed", "scaling"), (node.result, *node.operands[1:]))
    )
    return Launch(fused, tuple(operands.buffers), node.results, node.layout.weights * _WORK_OF_A_WEIGHT, node.origin)


def dequantize(node: nodes.Dequantize, operands: Operands) -> Launch:
    names = "floats", "packed", *["scaling"] * node.has_scaling, "wanted"
    fused = kernel.Dequantize(node.layout, node.result.shape[0], operands.named(names, (node.result, *node.operands)))
    return Launch(fused, tuple(operands.buffers), node.results, node.result.elements * _WORK_OF_A_WEIGHT, node.origin)


def attention(node: nodes.Attention, operands: Operands, used: set[Value]) -> Launch:
    named = {role: operands.strided(operand) for role, operand in node.named.items()}
    results = dict(zip(node.RESULTS, node.results, strict=False))
    if "log_sum_exp" in results and results["log_sum_exp"] not in used:
        del results["log_sum_exp"]
    kind = kernel.AttentionBackward if isinstance(node, nodes.AttentionBackward) else kernel.Attention
    buffers = tuple((role, operands.buffer(result)) for role, result in results.items())
    may_round = list(results) == ["output"] and all(_is_from_bytes(node.named[role]) for role in ("key", "value"))
    fused = kind(tuple(named.items()), buffers, node.pattern, node.softcap, node.fill, may_round=may_round)
    (*rows, dim), (*_, keys, value_dim) = named["query"].shape, named["value"].shape
    keys = keys * named["block_table"].shape[1] if "block_table" in named else keys
    depth = 3 * dim + 2 * value_dim if kind is kernel.AttentionBackward else dim + value_dim
    work = product(rows) * keys * depth * _WORK_OF_A_PRODUCT
    return Launch(fused, tuple(operands.buffers), tuple(results.values()), work, node.origin)


def _is_from_bytes(value: Value, steps: int = _MOST_STEPS_FROM_A_LAYER) -> bool:
    """Whether a quantized layer has just computed it. The unused part of a cache, by contrast, may hold anything."""
    if isinstance(value.node, nodes.Elementwise | nodes.View) and steps:
        return any(_is_from_bytes(operand, steps - 1) for operand in value.node.operands)
    return isinstance(value.node, nodes.QuantizedProduct)


def store_pages(node: nodes.StorePages, operands: Operands) -> Launch:
    pool, key, value, places = node.operands
    buffers = operands.named(("pool", "places"), (pool, places))
    fused = kernel.StorePages(pool.dtype, operands.strided(key), operands.strided(value), buffers)
    return Launch(fused, tuple(operands.buffers), (operands.buffers[0],), key.elements + value.elements, node.origin)


def paged_attention(node: nodes.PagedAttention, operands: Operands) -> Launch:
    query, pool, *indices = node.operands
    buffers = operands.named(("output", "ends", "lengths", "table", "sinks"), (node.result, *indices))
    table, value_dim = indices[2].shape, node.result.shape[2]
    fused = kernel.PagedAttention(
        operands.strided(query), operands.strided(pool), table, value_dim, node.sight, buffers
    )
    work = (query.elements + node.result.elements) * table[1] * PAGE * _WORK_OF_A_PRODUCT
    return Launch(fused, tuple(operands.buffers), node.results, work, node.origin)


def sort(node: nodes.Sort, operands: Operands) -> Launch:
    (keys,) = node.operands
    spare = Value(torch.int64, (3, *keys.shape))
    spare.node = node
    fused = kernel.Sort(keys.dtype, product(keys.shape[:-1]), keys.shape[-1], node.descending, node.wanted)
    written = (node.result, spare)
    return Launch(fused, (operands.writes.owner(keys), *written), written, keys.elements * _WORK_OF_A_KEY, node.origin)


def plain_matmul(node: nodes.PlainMatmul, operands: Operands) -> Launch:
    left, right = map(operands.strided, node.operands)
    fused = kernel.PlainMatmul(left, right, operands.buffer(node.result))
    work = node.result.elements * left.shape[2] * _WORK_OF_A_PRODUCT
    return Launch(fused, tuple(operands.buffers), node.results, work, node.origin)


def fourier(node: nodes.Fourier, operands: Operands) -> Launch:
    (rows, length), dtype = node.operands[0].shape, node.result.dtype
    spare = Value(dtype, ((26 + 16 * minimum(rows, 8)) * length + 1024,))  # as `fourier.h` asks
    spare.node, written = node, (*node.results, spare)
    names = "real_result", "imaginary_result", "spare", "real", "imaginary"
    buffers = operands.named(names, (*written, *node.operands))
    fused = kernel.Fourier(dtype, rows, length, node.result.shape[1], node.is_inverse, buffers)
    return Launch(fused, tuple(operands.buffers), written, rows * length * _WORK_OF_A_FREQUENCY, node.origin)


LAUNCHES: dict[type[nodes.Node], Callable[[Any, Operands], Launch]] = {
    nodes.Pack: pack,
    nodes.Quantize: quantize,
    nodes.Dequantize: dequantize,
    nodes.StorePages: store_pages,
    nodes.PagedAttention: paged_attention,
    nodes.Sort: sort,
    nodes.PlainMatmul: plain_matmul,
    nodes.Fourier: fourier,
}
"""For the kernels that need to know nothing but their node."""
