"""Matmuls and convolutions, each with its epilogue. A convolution is a matmul that gathers its left factor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lampwork.ir import kernel
from lampwork.ir.indexing import unflatten
from lampwork.ir.kernel import Loops, Strided
from lampwork.ir.sizes import Axis, Size, at_most, axes_of, dot, estimate, product, stride_along, substitute
from lampwork.targets.triton import tiles
from lampwork.targets.triton.emitter import syntax
from lampwork.targets.triton.emitter.loops import Body
from lampwork.targets.triton.emitter.syntax import ACROSS, DOWN, TYPES, Code, all_of, full
from lampwork.targets.triton.emitter.terms import Lanes, TermWriter, shape_of
from lampwork.targets.triton.hardware import Hardware
from lampwork.targets.triton.tiles import Tile, ceiling

_FIRST_OWN_AXIS = 900
"""Past the numbers of any epilogue's."""
_LARGEST_TILE_WITH_EARLY_LOADS = 2048
_CACHE_LINE, _MOST_PREFETCHED_BYTES = 128, 16 << 20


class Factor(NamedTuple):
    operand: Strided
    at: Sequence[Size]
    padded: int = 0
    """How many of its last coordinates may be out of range, which gives a zero."""


class Product(NamedTuple):
    axes: tuple[Axis, ...]
    """The batch, row, column and depth."""
    left: Factor
    right: Factor
    epilogue: Loops
    place: tuple[Size, Size, Size]
    """The epilogue's coordinates."""
    is_depthwise: bool = False
    """Whether the left factor differs from column to column."""

    @property
    def rows(self) -> Size:
        return self.axes[1].extent


def describe(body: kernel.Matmul | kernel.Convolution) -> Product:
    return _of_matmul(body) if isinstance(body, kernel.Matmul) else _of_convolution(body)


def _own_axes(*extents: Size) -> tuple[tuple[Axis, ...], list[Size]]:
    axes = tuple(Axis(_FIRST_OWN_AXIS + number, extent) for number, extent in enumerate(extents))
    return axes, [axis.expr for axis in axes]


def _of_matmul(body: kernel.Matmul) -> Product:
    *batches, rows, depth = body.left.shape
    axes, (batch, row, column, step) = _own_axes(product(batches), rows, body.right.shape[3], depth)
    outer = unflatten(batch, tuple(batches))
    factors = Factor(body.left, (*outer, row, step)), Factor(body.right, (*outer, step, column))
    return Product(axes, *factors, body.epilogue, (batch, row, column))


def _of_convolution(body: kernel.Convolution) -> Product:
    (filters, *window), pixels = body.weight.shape, (body.image.shape[0], *body.out_size)
    is_depthwise = window[0] == 1 and filters == body.groups
    groups, each = (1, filters) if is_depthwise else (body.groups, filters // body.groups)
    axes, (group, row, column, step) = _own_axes(groups, product(pixels), each, product(window))
    image, *position = unflatten(row, pixels)
    channel, *tap = unflatten(step, tuple(window), (1, 2, 3, 0) if body.weight.strides[1] == 1 else None)
    geometry = zip(position, tap, body.stride, body.padding, body.dilation, strict=True)
    read = [at * stride - margin + place * gap for at, place, stride, margin, gap in geometry]
    left = Factor(body.image, (image, column if is_depthwise else group * window[0] + channel, *read), len(read))
    column = group * each + column
    place = (0, row, column) if body.channels_last else (image, column, row - image * product(body.out_size))
    return Product(axes, left, Factor(body.weight, (column, channel, *tap)), body.epilogue, place, is_depthwise)


def write_product(code: Code, problem: Product, expected_rows: int, hardware: Hardware) -> Body:
    batch, row, column, depth = problem.axes
    sizes = estimate(batch.extent), expected_rows, estimate(column.extent), tiles.expected(depth.extent)
    if problem.is_depthwise:
        tile = tiles.for_depthwise(*sizes[1:3])
    elif row.extent == 1:
        tile = tiles.for_one_row(sizes[0], *sizes[2:], stride_along(_address(problem.right), depth) == 1, hardware)
    else:
        tile = tiles.for_product(*sizes, _common_dtype(problem).itemsize, hardware)

    writer, program = TermWriter(code, problem.epilogue), code.let(code.index("tl.program_id(0)"), "program")
    down, across = ceiling(row.extent, tile.rows), ceiling(column.extent, tile.columns)
    first_row = "0" if down == 1 else f"{program} % {code.size(down)} * {tile.rows}"
    first_column = f"{program} // {code.size(down)} % {code.size(across)} * {tile.columns}"
    writer.bind([batch], Lanes(code.let(f"{program} // {code.size(down * across)}", "i")))
    writer.bind([row], writer.span(first_row, row.extent, tile.rows, DOWN))
    writer.bind([column], writer.span(first_column, column.extent, tile.columns, ACROSS))
    for axis, at in zip(problem.epilogue.axes, problem.place, strict=True):
        lanes = [writer.lanes[one] for one in sorted(axes_of(at))]
        index = code.let(code.index("0") if at == 0 else code.size(at), "i")
        writer.bind([axis], Lanes(index, shape_of(lanes), all_of(*(one.mask for one in lanes))))

    if hardware.starts_kernels_early:
        _prefetch_weight(writer, problem, tile)
    code.early_lines, terms = len(code.lines), problem.epilogue.terms
    if tile.rows * tile.columns <= _LARGEST_TILE_WITH_EARLY_LOADS:  # their latency then hides behind the main loop
        for place, term in enumerate(terms):
            if isinstance(term, kernel.Load) and not term.operands:
                writer.value(place)
    total = (_sum_of_products if problem.is_depthwise or row.extent == 1 else _sum_of_dots)(writer, problem, tile)
    writer.given = {place: total for place, term in enumerate(terms) if isinstance(term, kernel.TileValue)}
    writer.store(len(terms) - 1)
    return Body(code, batch.extent * down * across, tile)


def _address(factor: Factor) -> Size:
    return factor.operand.offset + dot(factor.at, factor.operand.strides)


def _prefetch_weight(writer: TermWriter, problem: Product, tile: Tile) -> None:
    """While the kernel before this one ends, the memory would otherwise be idle."""
    code, (batch, row, column, depth), operand = writer.code, problem.axes, problem.right.operand
    address, in_a_line = _address(problem.right), _CACHE_LINE // operand.dtype.itemsize
    if stride_along(address, depth) != 1 or not isinstance(depth.extent, int) or batch.extent != 1:
        return
    room = min(_MOST_PREFETCHED_BYTES // _CACHE_LINE // max(estimate(column.extent), 1), 1024 // tile.columns)
    lines = tiles.power_of_two(min(depth.extent // in_a_line, room) + 1) // 2
    if lines and estimate(row.extent) <= 8 * tile.rows:
        start, mask = code.size(substitute(address, {depth: 0})), writer.lanes[column].mask
        start = f"tl.where({mask}, {start}, 0)" if mask else start
        code.line(f"prefetch(p{operand.buffer} + {start} + tl.arange(0, {lines}){DOWN} * {in_a_line})")


def _common_dtype(problem: Product) -> torch.dtype:
    return torch.promote_types(problem.left.operand.dtype, problem.right.operand.dtype)


def _load(writer: TermWriter, factor: Factor, depth: Axis, shape: Sequence[int], dtype: torch.dtype) -> str:
    code, address = writer.code, _address(factor)
    mentioned = sorted({depth, *(axis for at in factor.at for axis in axes_of(at))})
    masks = [writer.lanes[axis].mask for axis in mentioned]
    for at, extent in list(zip(factor.at, factor.operand.shape, strict=True))[len(factor.at) - factor.padded :]:
        masks += [] if at_most(0, at) else [f"({code.size(at)} >= 0)"]
        masks += [] if at_most(at + 1, extent) else [f"({code.size(at)} < {code.size(extent)})"]
    # Apart, so that the first sum is made once, outside the loop.
    start = substitute(address, {depth: 0})
    pointer = f"p{factor.operand.buffer} + {code.size(start)} + {code.size(address - start)}"
    loaded = code.variable(syntax.load(f"tl.broadcast_to({pointer}, {list(shape)})", all_of(*masks)))
    return loaded if factor.operand.dtype == dtype else f"{loaded}.to({TYPES[dtype]})"


def _sum_of_dots(writer: TermWriter, problem: Product, tile: Tile) -> str:
    code, depth, dtype = writer.code, problem.axes[3], _common_dtype(problem)
    total = code.variable(full(0, torch.float32, tile[:2]), "total")
    with code.block(f"for step in range(0, {code.size(depth.extent)}, {tile.depth})"):
        writer.bind([depth], writer.span("step", depth.extent, tile.depth, ACROSS))
        left = _load(writer, problem.left, depth, (tile.rows, tile.depth), dtype)
        writer.bind([depth], writer.span("step", depth.extent, tile.depth, DOWN))
        right = _load(writer, problem.right, depth, (tile.depth, tile.columns), dtype)
        code.line(f"{total} = {multiply(left, right, dtype, total)}")
    return total


def multiply(left: str, right: str, dtype: torch.dtype, total: str | None = None) -> str:
    """Three products in TF32 are as exact as one in float32, and still use the tensor cores."""
    precision = ', input_precision="tf32x3"' * (dtype == torch.float32)
    return f"tl.dot({left}, {right}{f', {total}' if total else ''}{precision})"


def _sum_of_products(writer: TermWriter, problem: Product, tile: Tile) -> str:
    """With one row, the tile's rows go along the depth instead. A depthwise convolution takes a tap at a time."""
    code, depth = writer.code, problem.axes[3]
    height = max(tile.rows, tile.depth)
    total = code.variable(full(0, torch.float32, (height, tile.columns)), "total")
    with code.block(f"for step in range(0, {code.size(depth.extent)}, {tile.depth})"):
        is_tap = problem.is_depthwise
        writer.bind(
            [depth], Lanes(code.let(code.index("step"))) if is_tap else writer.span("step", depth.extent, height, DOWN)
        )
        left = _load(writer, problem.left, depth, (height, tile.columns if is_tap else 1), torch.float32)
        right = _load(writer, problem.right, depth, (tile.depth, tile.columns), torch.float32)
        code.line(f"{total} = tl.fma({left}, {right}, {total})")
    return total if is_tap else code.let(f"tl.reduce({total}, 0, add, keep_dims=True)")
