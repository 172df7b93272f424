"""Writes the fields of the structs that describe a launch to a hand-written kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from lampwork.ir import kernel, nodes
from lampwork.ir.attention import Neighborhood
from lampwork.ir.indexing import as_strides
from lampwork.ir.kernel import Loops, Strided
from lampwork.ir.sizes import Size, axes_of
from lampwork.support.dtypes import name_of
from lampwork.targets.cpu.emitter import syntax
from lampwork.targets.cpu.emitter.syntax import MEMORY_TYPES

_MOST_TOUCHED = 2
_TYPES = {
    torch.float32: "LW_FLOAT32",
    torch.float16: "LW_FLOAT16",
    torch.bfloat16: "LW_BFLOAT16",
    torch.bool: "LW_BOOL",
    torch.int8: "LW_INT8",
}


def _sizes(**sizes: Size) -> dict[str, str]:
    return {name: syntax.size(size) for name, size in sizes.items()}


def _array(sizes: Iterable[Size]) -> str:
    return f"{{{', '.join(map(syntax.size, sizes))}}}"


def _pointer(operand: Strided) -> str:
    pointer = f"(const {MEMORY_TYPES[operand.dtype]} *)lw_buffer(call, {operand.buffer})"
    return pointer if operand.offset == 0 else f"{pointer} + {syntax.factor(operand.offset)}"


def _operand(operand: Strided) -> str:
    return f"{{{_pointer(operand)}, {_TYPES[operand.dtype]}, {_array(operand.strides)}}}"


def _operands(**operands: Strided | None) -> dict[str, str]:
    return {name: _operand(operand) for name, operand in operands.items() if operand}


def _buffers(numbers: Iterable[tuple[str, int]]) -> dict[str, str]:
    return {name: f"lw_buffer(call, {number})" for name, number in numbers}


def _epilogue(name: str, loops: Loops) -> str:
    """Writes an epilogue, with what to prefetch for it: the output, and anything as large that it reads."""
    shape, touched = tuple(axis.extent for axis in loops.axes), []
    for term in reversed(loops.terms):
        if (
            isinstance(term, kernel.Load | kernel.Store)
            and term.dtype in _TYPES
            and axes_of(term.at) <= set(loops.axes)
        ):
            layout = as_strides(term.at, loops.axes)
            if layout and layout[0][1] != 0 and layout[0][2] == 1:
                touched.append(_operand(Strided(term.buffer, term.dtype, shape, *layout)))
    if (rounding := loops.rounding) and rounding.activations.rounding == "fixed":
        touched.append(_operand(Strided(rounding.rounded, torch.int8, shape, (0, shape[2], 1), 0)))
    return f"{{{name}, call, {{{', '.join(touched[:_MOST_TOUCHED]) or '{0}'}}}}}"


def matmul(body: kernel.Matmul, epilogue: str) -> dict[str, str]:
    outer, inner, rows, depth = body.left.shape
    return {
        **_sizes(outer=outer, inner=inner, rows=rows, columns=body.right.shape[3], depth=depth),
        **_operands(left=body.left, right=body.right),
        "epilogue": _epilogue(epilogue, body.epilogue),
    }


def plain_matmul(body: kernel.PlainMatmul) -> dict[str, str]:
    (batch, rows, depth), factors = body.left.shape, {"left": body.left, "right": body.right}
    return {
        "type": f"LW_PLAIN_{name_of(body.left.dtype).upper()}",
        **_sizes(batch=batch, rows=rows, columns=body.right.shape[2], depth=depth),
        **{name: f"{{{_pointer(one)}, {_array(one.strides)}}}" for name, one in factors.items()},
        "result": f"lw_buffer(call, {body.result})",
    }


def fourier(body: kernel.Fourier) -> dict[str, str]:
    fields = _sizes(rows=body.rows, length=body.length, kept=body.kept) | {"inverse": str(body.is_inverse).lower()}
    return fields | _buffers(body.buffers)


def pack(body: kernel.Pack) -> dict[str, str]:
    return {"shape": _array(body.weight.shape), "weight": _operand(body.weight), "packed": "lw_buffer(call, 1)"}


def convolution(body: kernel.Convolution, epilogue: str) -> dict[str, str]:
    batch, in_channels, *in_size = body.image.shape
    out_channels, _, *window = body.weight.shape
    geometry = {"in_size": in_size, "out_size": body.out_size, "window": window}
    geometry |= {"stride": body.stride, "padding": body.padding, "dilation": body.dilation}
    return {
        **_sizes(batch=batch, in_channels=in_channels, out_channels=out_channels, groups=body.groups),
        **{name: _array(sizes) for name, sizes in geometry.items()},
        **_operands(input=body.image, weight=body.weight),
        "epilogue": _epilogue(epilogue, body.epilogue),
        "channels_last": str(body.channels_last).lower(),
    }


def chain(body: kernel.Chain, epilogues: str) -> dict[str, str]:
    fields = _sizes(count=len(body.links))
    for number, link in enumerate(body.links):
        if isinstance(link, kernel.Matmul):
            own = {f"matmul.{name}": text for name, text in matmul(link, f"{epilogues}{number}").items()}
            own["is_packed"] = str(link.right.is_packed).lower()
        else:
            own = {f"convolution.{name}": text for name, text in convolution(link, f"{epilogues}{number}").items()}
            own["is_convolution"] = "true"
        fields |= {f"links[{number}].{name}": text for name, text in own.items()}
    return fields


def attention(body: kernel.Attention) -> dict[str, str]:
    named, (left, right, from_end, grid) = dict(body.operands), body.pattern
    batch, heads, queries, dim = named["query"].shape
    _, key_heads, keys, value_dim = named["value"].shape
    fields = _sizes(batch=batch, heads=heads, key_heads=key_heads, queries=queries, keys=keys)
    fields |= _sizes(dim=dim, value_dim=value_dim, before=left + 1, after=right + 1)
    fields |= {"from_end": str(from_end).lower(), "softcap": body.softcap.hex()}
    for role, operand in named.items():
        fields[role] = _operand(operand) if role in nodes.Attention.STRIDED else f"lw_buffer(call, {operand.buffer})"
    fields["scale"] = f"*({_pointer(named['scale'])})"
    if "query_offsets" in named:
        fields |= _sizes(sequences=named["query_offsets"].shape[0] - 1)
    if "block_table" in named:
        fields |= _sizes(page_size=keys, keys=keys * named["block_table"].shape[1])
    if body.fill is not None:
        fields |= {"has_fill": "true", "fill": "-__builtin_inff()" if body.fill == -math.inf else body.fill.hex()}
    if body.may_round:
        fields["may_round"] = "true"
    if grid:
        axes = (Neighborhood(1, 1, 1, 1, False),) * (3 - len(grid)) + grid
        fields["grid"] = f"{{{', '.join(_array((*axis[:4], int(axis.causal))) for axis in axes)}}}"
    return fields | _buffers(body.results)


def attention_backward(body: kernel.Attention) -> dict[str, str]:
    return {name if name.startswith("grad_") else f"forward.{name}": text for name, text in attention(body).items()}


def store_pages(body: kernel.StorePages) -> dict[str, str]:
    tokens, heads, dim = body.key.shape
    fields = _sizes(tokens=tokens, heads=heads, dim=dim, value_dim=body.value.shape[2]) | {"type": _TYPES[body.dtype]}
    return fields | _operands(key=body.key, value=body.value) | _buffers(body.buffers)


def paged_attention(body: kernel.PagedAttention) -> dict[str, str]:
    (_, heads, dim), (sequences, width), sight = body.query.shape, body.table, body.sight
    return {
        **_sizes(sequences=sequences, width=width, heads=heads, key_heads=body.pool.shape[1]),
        **_sizes(dim=dim, value_dim=body.value_dim, window=sight.window),
        "scale": sight.scale.hex(),
        "softcap": sight.softcap.hex(),
        "is_causal": str(sight.is_causal).lower(),
        **_operands(query=body.query, pool=body.pool),
        **_buffers(body.buffers),
    }


def sort(body: kernel.Sort) -> dict[str, str]:
    return {
        **_sizes(rows=body.rows, length=body.length, wanted=body.wanted),
        "floating": str(body.dtype.is_floating_point).lower(),
        "descending": str(body.descending).lower(),
        **{name: f"lw_buffer(call, {number})" for number, name in enumerate(("keys", "positions", "spare"))},
    }


def _quantized(body: kernel.Quantize | kernel.Dequantize | kernel.QuantizedProduct) -> dict[str, str]:
    return {"layout": _array(body.layout.words)} | _buffers(body.buffers)


def quantize(body: kernel.Quantize) -> dict[str, str]:
    return _quantized(body) | {"weight": _operand(body.weight), "window": _array(body.weight.shape[2:])}


def dequantize(body: kernel.Dequantize) -> dict[str, str]:
    return _quantized(body) | _sizes(count=body.count)


def quantized_product(body: kernel.QuantizedProduct, epilogue: str) -> dict[str, str]:
    geometry, rounding = body.windows._asdict(), body.epilogue.rounding
    fields = _quantized(body)
    if body.offset != 0:
        fields["packed"] = f"(const char *){fields['packed']} + {syntax.factor(body.offset)}"
    return {
        **fields,
        **_sizes(batch=geometry.pop("batch"), whole_columns=rounding.activations.block if rounding else 0),
        **{name: _array(sizes) for name, sizes in geometry.items()},
        "epilogue": _epilogue(epilogue, body.epilogue),
    }


def round_tile(rounding: kernel.Rounding, tile: str) -> str:
    """A whole statement, since the kernel that computes the tile makes this call."""
    kind, *sizes = rounding.activations
    buffers = (
        "NULL" if number is None else f"lw_buffer(call, {number})" for number in (rounding.scaling, rounding.rounded)
    )
    fields = ", ".join(map(str, (f"LW_ROUND_{kind.upper()}", *sizes, *buffers)))
    return f"lw_round_tile(&(lw_round_problem){{{fields}}}, {tile});"
