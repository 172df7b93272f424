"""Writes each kind of kernel as a C function."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from lampwork.ir import kernel
from lampwork.ir.kernel import Kernel, Loops
from lampwork.ir.primitives import PRIMITIVES
from lampwork.ir.sizes import Axis, Expr, Size, Symbol, axes_of, estimate, product, symbols_of
from lampwork.support.dtypes import name_of
from lampwork.targets.cpu.emitter import problems, syntax
from lampwork.targets.cpu.emitter.scopes import Scopes
from lampwork.targets.cpu.emitter.statements import Statements
from lampwork.targets.cpu.emitter.syntax import MEMORY_TYPES, Writer
from lampwork.targets.cpu.source import signature

_ENOUGH_ROWS = 64
_CHUNK = 256
"""The innermost loop is shared out in pieces of this many steps, so that threads keep off each other's cache lines."""
_COSTLY_TERM = 8


def write_kernel(name: str, body: Kernel, symbol_slots: Mapping[Symbol, int], lanes: int) -> str:
    function = _Function(symbol_slots, lanes)
    if isinstance(body, kernel.Product):
        function.epilogue(f"{name}_tile", body.epilogue, _has_aligned_tiles(body))
    for number, link in enumerate(body.links if isinstance(body, kernel.Chain) else ()):
        function.epilogue(f"{name}_tile{number}", link.epilogue, aligned=False)
    with function.out.block(signature(name)):
        function.declare_symbols(body)
        match body:
            case Loops():
                function.loops(body)
            case kernel.Matmul():
                function.call("matmul", problems.matmul(body, f"{name}_tile"), body.form)
            case kernel.Convolution():
                function.call("convolution", problems.convolution(body, f"{name}_tile"), body.form)
            case kernel.Chain():
                function.call("chain", problems.chain(body, f"{name}_tile"))
            case kernel.AttentionBackward():
                function.call("attention_backward", problems.attention_backward(body))
            case kernel.Attention():
                function.call("attention", problems.attention(body), body.form)
            case kernel.StorePages():
                function.call("store_pages", problems.store_pages(body))
            case kernel.PagedAttention():
                function.call("paged_attention", problems.paged_attention(body))
            case kernel.Pack():
                function.call("pack", problems.pack(body), "panels")
            case kernel.Quantize():
                function.call("quantize", problems.quantize(body))
            case kernel.Dequantize():
                function.call("dequantize", problems.dequantize(body))
            case kernel.QuantizedProduct():
                function.call("quantized_product", problems.quantized_product(body, f"{name}_tile"))
            case kernel.PlainMatmul():
                function.call("plain_matmul", problems.plain_matmul(body))
            case kernel.Fourier():
                function.call("fourier", problems.fourier(body), name_of(body.dtype))
            case kernel.Sort():
                function.call("sort", problems.sort(body))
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
        for buffer, term in sorted({term.buffer: term for term in accesses if term.buffer != kernel.STAGING}.items()):
            qualifier = "const " if isinstance(term, kernel.Load) else ""
            self.out.line(f"{qualifier}{MEMORY_TYPES[term.dtype]} *const b{buffer} = lw_buffer(call, {buffer});")

    def call(self, name: str, fields: Mapping[str, str], form: str | None = None) -> None:
        with self.out.block(f"lw_{name}{f'_{form}' if form else ''}(thread, &(lw_{name}_problem)", ");"):
            self.out.line(*(f".{field} = {value}," for field, value in fields.items()))

    def epilogue(self, name: str, loops: Loops, aligned: bool) -> None:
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
                if loops.rounding:  # the tile is scratch memory, so its results can take the place of its sums
                    self.out.line("float *const staged = (float *)tile_row;")
                with statements.loop(column, "first_column", "end_column", aligned):
                    pass
                self.out.line("tile_row += stride;")
            if loops.rounding:
                self.out.line(problems.round_tile(loops.rounding, "tile"))
        self.out.line("")

    def loops(self, loops: Loops) -> None:
        """The outer loops become one range of rows, which the threads share."""
        scopes = Scopes(loops)
        statements = Statements(scopes, self.out, self.lanes)
        shared = _shared_axes(scopes)
        chunked = shared[-1] if shared and shared[-1] == loops.axes[-1] and not _has_fold(scopes, shared[-1]) else None
        chunked = chunked or next(iter(scopes.vector_axes & set(shared)), None)
        if loops.rounding:
            self.out.line("float *const staged = thread->scratch;")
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
            with statements.loops(loops.axes[len(shared) :]):
                pass
            if loops.rounding:
                tile = f"&(lw_tile){{staged, .row = row, .rows = 1, .columns = {loops.rounding.activations.width}}}"
                self.out.line(problems.round_tile(loops.rounding, tile))


def _has_aligned_tiles(body: Kernel) -> bool:
    """Whether each tile starts on a whole vector, and ends on one or with its row."""
    return isinstance(body, kernel.QuantizedProduct) and body.layout.groups == 1


def _has_fold(scopes: Scopes, axis: Axis) -> bool:
    return any(isinstance(scopes.terms[place], kernel.Fold) for place in scopes.inside[axis])


def _shared_axes(scopes: Scopes) -> list[Axis]:
    """The fewest outer axes that give threads enough rows. None is inside a fold, which each row would repeat."""
    if scopes.loops.rounding:  # a thread stages a whole row
        staging = next(
            term for term in scopes.terms if isinstance(term, kernel.Store) and term.buffer == kernel.STAGING
        )
        return [axis for axis in scopes.loops.axes if axis not in axes_of(staging.at)]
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
