"""Writes each kind of kernel as a C function."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lampwork.ir import kernel, nodes
from lampwork.ir.attention import Neighborhood
from lampwork.ir.indexing import as_strides
from lampwork.ir.kernel import Kernel, Loops, Strided
from lampwork.ir.primitives import PRIMITIVES
from lampwork.ir.sizes import Axis, Expr, Size, Symbol, axes_of, estimate, product, symbols_of
from lampwork.targets.cpu.emitter import syntax
from lampwork.targets.cpu.emitter.scopes import Scopes
from lampwork.targets.cpu.emitter.statements import Statements
from lampwork.targets.cpu.emitter.syntax import MEMORY_TYPES, Writer

_ENOUGH_ROWS = 64
_CHUNK = 256
"""The innermost loop is shared out in pieces of this many steps, so that threads keep off each other's cache lines."""
_COSTLY_TERM = 8
_MOST_TOUCHED = 2
_TYPES = {
    torch.float32: "LW_FLOAT32",
    torch.float16: "LW_FLOAT16",
    torch.bfloat16: "LW_BFLOAT16",
    torch.bool: "LW_BOOL",
}


def signature(name: str) -> str:
    return f"void {name}(lw_thread *thread, const lw_call *call)"


def write_kernel(name: str, body: Kernel, symbol_slots: Mapping[Symbol, int], lanes: int) -> str:
    function = _Function(symbol_slots, lanes)
    if isinstance(body, kernel.Matmul | kernel.Convolution):
        function.epilogue(f"{name}_tile", body.epilogue)
    with function.out.block(signature(name)):
        function.declare_symbols(body)
        match body:
            case Loops():
                function.loops(body)
            case kernel.Matmul():
                function.call("matmul", _matmul(body, f"{name}_tile"), body.form)
            case kernel.Convolution():
                function.call("convolution", _convolution(body, f"{name}_tile"))
            case kernel.AttentionBackward():
                function.call("attention_backward", _attention_backward(body))
            case kernel.Attention():
                function.call("attention", _attention(body))
            case kernel.Pack():
                function.call("pack", _pack(body), body.form)
            case kernel.Sort():
                function.call("sort", _sort(body))
    return function.out.text()


class _Function:
    def __init__(self, symbol_slots: Mapping[Symbol, int], lanes: int) -> None:
        self.symbol_slots, self.lanes = symbol_slots, lanes
        self.out = Writer()

    def declare_symbols(self, body: Kernel) -> None:
        if self.symbol_slots:
            for symbol in sorted(symbols_of(*_sizes_in(body))):
                self.out.line(f"const int64_t {symbol.name} = call->slots[{self.symbol_slots[symbol]}].size;")

    def declare_buffers(self, loops: Loops) -> None:
        accesses = [term for term in loops.terms if isinstance(term, kernel.Load | kernel.Store)]
        for buffer, term in sorted({term.buffer: term for term in accesses}.items()):
            qualifier = "const " if isinstance(term, kernel.Load) else ""
            self.out.line(f"{qualifier}{MEMORY_TYPES[term.dtype]} *const b{buffer} = lw_buffer(call, {buffer});")

    def call(self, name: str, fields: Mapping[str, str], form: str | None = None) -> None:
        with self.out.block(f"lw_{name}{f'_{form}' if form else ''}(thread, &(lw_{name}_problem)", ");"):
            self.out.line(*(f".{field} = {value}," for field, value in fields.items()))

    def epilogue(self, name: str, loops: Loops) -> None:
        statements = Statements(Scopes(loops, is_epilogue=True), self.out, self.lanes)
        batch, row, column = loops.axes
        with self.out.block(f"static void {name}(const void *context, const lw_tile *tile)"):
            self.out.line("const lw_call *call = context;")
            self.declare_symbols(loops)
            self.declare_buffers(loops)
            self.out.line(
                "const int64_t end_row = tile->row + tile->rows, stride = tile->stride;",
                "const int64_t first_column = tile->column, end_column = first_column + tile->columns;",
                "const float *tile_row = tile->data - first_column;",
            )
            statements.scope(None)
            self.out.line(f"const int64_t i{batch.number} = tile->batch;")
            statements.scope(batch)
            with statements.loop(row, "tile->row", "end_row"):
                with statements.loop(column, "first_column", "end_column", aligned=False):
                    pass
                self.out.line("tile_row += stride;")
        self.out.line("")

    def loops(self, loops: Loops) -> None:
        """The outer loops become one range of rows, which the threads share."""
        scopes = Scopes(loops)
        statements = Statements(scopes, self.out, self.lanes)
        shared = _shared_axes(scopes)
        chunked = shared[-1] if shared and shared[-1] == loops.axes[-1] and not _has_fold(scopes, shared[-1]) else None
        chunked = chunked or next(iter(scopes.vector_axes & set(shared)), None)
        counts = [(axis.extent + _CHUNK - 1) // _CHUNK if axis == chunked else axis.extent for axis in shared]
        self.declare_buffers(loops)
        if any(not isinstance(axis.extent, int) or axis.extent == 0 for axis in loops.axes):
            self.out.line(f"if ({' || '.join(f'{syntax.size(axis.extent)} <= 0' for axis in loops.axes)}) return;")
        self.out.line(
            f"const int64_t rows = {' * '.join(map(syntax.factor, counts)) or 1};",
            f"const int64_t tasks = lw_task_count(thread, rows, {syntax.size(_work(scopes))});",
        )
        with self.out.block("LW_FOR_TASKS(task, thread, tasks)"), contextlib.ExitStack() as stack:
            statements.scope(None)
            if shared:
                self.out.line("const int64_t first = lw_task_start(task, tasks, rows);")
                self.out.line("const int64_t end = lw_task_start(task + 1, tasks, rows);")
                stack.enter_context(self.out.block("for (int64_t row = first; row < end; row++)"))
            for depth, axis in enumerate(shared):
                inner = counts[depth + 1 :]
                step = f"lw_divide(row, {' * '.join(map(syntax.factor, inner))})" if inner else "row"
                step = f"{step} % {syntax.factor(counts[depth])}" if depth else step
                if axis == chunked:
                    self.out.line(f"const int64_t start = {step} * {_CHUNK};")
                    self.out.line(f"const int64_t stop = lw_min(start + {_CHUNK}, {syntax.size(axis.extent)});")
                    stack.enter_context(statements.loop(axis, "start", "stop"))
                else:
                    self.out.line(f"const int64_t i{axis.number} = {step};")
                    statements.scope(axis)
            stack.enter_context(statements.loops(loops.axes[len(shared) :]))


def _has_fold(scopes: Scopes, axis: Axis) -> bool:
    return any(isinstance(scopes.terms[place], kernel.Fold) for place in scopes.inside[axis])


def _shared_axes(scopes: Scopes) -> list[Axis]:
    """The fewest outer axes that give threads enough rows. None is inside a fold, which each row would repeat."""
    shared: list[Axis] = []
    for axis in scopes.loops.axes:
        if axis in scopes.loops.ordered:
            break
        shared.append(axis)
        if _has_fold(scopes, axis) or estimate(product(axis.extent for axis in shared)) >= _ENOUGH_ROWS:
            break
    return shared


def _work(scopes: Scopes) -> Size:
    def weight(term: kernel.Term) -> int:
        return _COSTLY_TERM if isinstance(term, kernel.Apply) and PRIMITIVES[term.primitive].costly else 1

    weights: dict[frozenset[Axis], int] = {}
    for term, needs in zip(scopes.terms, scopes.needs, strict=True):
        weights[needs] = weights.get(needs, 0) + weight(term)
    return sum(product(axis.extent for axis in needs) * total for needs, total in weights.items())


def _sizes_in(part: Any) -> Iterator[Size]:
    if isinstance(part, Expr):
        yield part
    elif isinstance(part, Axis):
        yield part.extent
    elif isinstance(part, tuple):
        for item in part:
            yield from _sizes_in(item)
    elif dataclasses.is_dataclass(part):
        yield from _sizes_in(tuple(vars(part).values()))


# ---- the problems of `kernels.h` and `sort.h`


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
    return f"{{{name}, call, {{{', '.join(touched[:_MOST_TOUCHED]) or '{0}'}}}}}"


def _matmul(body: kernel.Matmul, epilogue: str) -> dict[str, str]:
    outer, inner, rows, depth = body.left.shape
    return {
        **_sizes(outer=outer, inner=inner, rows=rows, columns=body.right.shape[3], depth=depth),
        **_operands(left=body.left, right=body.right),
        "epilogue": _epilogue(epilogue, body.epilogue),
    }


def _pack(body: kernel.Pack) -> dict[str, str]:
    return {"shape": _array(body.weight.shape), "weight": _operand(body.weight), "packed": "lw_buffer(call, 1)"}


def _convolution(body: kernel.Convolution, epilogue: str) -> dict[str, str]:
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


def _attention(body: kernel.Attention) -> dict[str, str]:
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
    if grid:
        axes = (Neighborhood(1, 1, 1, 1, False),) * (3 - len(grid)) + grid
        fields["grid"] = f"{{{', '.join(_array((*axis[:4], int(axis.causal))) for axis in axes)}}}"
    return fields | {role: f"lw_buffer(call, {buffer})" for role, buffer in body.results}


def _attention_backward(body: kernel.Attention) -> dict[str, str]:
    return {name if name.startswith("grad_") else f"forward.{name}": text for name, text in _attention(body).items()}


def _sort(body: kernel.Sort) -> dict[str, str]:
    return {
        **_sizes(rows=body.rows, length=body.length, wanted=body.wanted),
        "floating": str(body.dtype.is_floating_point).lower(),
        "descending": str(body.descending).lower(),
        **{name: f"lw_buffer(call, {number})" for number, name in enumerate(("keys", "positions", "spare"))},
    }
