"""A loop nest as a kernel, in which each program takes a tile of some rows by some columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lampwork.ir import kernel
from lampwork.ir.kernel import Fold, Loops
from lampwork.ir.sizes import Axis, Size, axes_of, product, stride_along
from lampwork.schedule.nests import needed_loops
from lampwork.targets.triton import tiles
from lampwork.targets.triton.emitter import operations, syntax
from lampwork.targets.triton.emitter.syntax import ACROSS, DOWN, Code, all_of, full
from lampwork.targets.triton.emitter.terms import Lanes, TermWriter, shape_of
from lampwork.targets.triton.hardware import Hardware
from lampwork.targets.triton.tiles import Tile, ceiling

_LONGEST_SERIAL_FOLD = 32
_SHORTEST_SIDE = 8
_ATOMIC = (torch.float32, torch.float64, torch.int32, torch.int64)


class Body(NamedTuple):
    """A kernel that has been written, but for its signature."""

    code: Code
    programs: Size
    tile: Tile


def _extent(axes: Sequence[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def write_loops(code: Code, loops: Loops, hardware: Hardware, is_deterministic: bool) -> Body:
    last = loops.terms[-1]
    if isinstance(last, kernel.Require) and len(last.operands) > 1:
        return _in_rows(code, loops, 0, Tile(1, 256, 4))
    if any(isinstance(term, kernel.Running) for term in loops.terms):
        tile = tiles.for_rows(_extent(loops.axes[:-1]), loops.axes[-1].extent, hardware)
        return _in_rows(code, loops, len(loops.axes) - 1, tile)
    if loops.ordered and isinstance(last, kernel.Store) and not _may_collide(last, is_deterministic):
        return _in_order(code, loops, hardware)
    if folds := _long_folds(loops):
        level = min(folds.values())
        outermost = [place for place in folds if folds[place] == level]
        return _in_rows(code, loops, level, _tile_for_folds(loops, level, outermost, hardware), outermost)
    return _pointwise(code, loops, hardware)


def _may_collide(store: kernel.Store, is_deterministic: bool) -> bool:
    """Whether steps that write to one place may race, as they do in torch's own kernels."""
    if store.combine is None:
        return not is_deterministic
    return (
        store.combine == "add" and store.dtype in _ATOMIC and not (is_deterministic and store.dtype.is_floating_point)
    )


def _long_folds(loops: Loops) -> dict[int, int]:
    """The reductions that threads should share, each with how many of the kernel's loops it lies in."""
    found = {}
    for place, (term, needs) in enumerate(zip(loops.terms, needed_loops(loops), strict=True)):
        if isinstance(term, Fold) and needs <= set(loops.axes):
            level = max((loops.axes.index(axis) + 1 for axis in needs), default=0)
            if tiles.expected(_extent(term.axes)) > (
                _LONGEST_SERIAL_FOLD if level == len(loops.axes) else _SHORTEST_SIDE
            ):
                found[place] = level
    return found


def _tile_for_folds(loops: Loops, level: int, places: Sequence[int], hardware: Hardware) -> Tile:
    folds = [term.axes for place in places if isinstance(term := loops.terms[place], Fold)]
    rows, length = _extent(loops.axes[:level]), max(map(_extent, (*folds, loops.axes[level:])), key=tiles.expected)
    reads = [term.at for term in loops.terms if isinstance(term, kernel.Load) and folds[0][-1] in axes_of(term.at)]

    def steps_by_one(axis: Axis) -> int:
        return sum(stride_along(at, axis) == 1 for at in reads)

    if level and steps_by_one(loops.axes[level - 1]) > steps_by_one(folds[0][-1]):
        return tiles.for_columns(rows, length)
    return tiles.for_rows(rows, length, hardware)


def _effects(loops: Loops) -> list[int]:
    return [place for place, term in enumerate(loops.terms) if isinstance(term, kernel.Store | kernel.Require)]


def _finish(writer: TermWriter, place: int) -> None:
    if isinstance(term := writer.terms[place], kernel.Store):
        writer.store(place, is_atomic=bool(term.combine and writer.loops.ordered))
    else:
        _require(writer, place)


def _pointwise(code: Code, loops: Loops, hardware: Hardware) -> Body:
    """Where it reads along one axis and writes along another, the tile has both."""
    writer, program = TermWriter(code, loops), code.let(code.index("tl.program_id(0)"), "program")
    if (turned := _axis_read_across(loops)) is None:
        tile = tiles.for_elements(count := _extent(loops.axes), hardware)
        writer.bind(loops.axes, writer.span(f"{program} * {tile.rows}", count, tile.rows, ""))
        programs = ceiling(count, tile.rows)
    else:
        rows, columns = (*(axis for axis in loops.axes[:-1] if axis != turned), turned), loops.axes[-1:]
        tile = tiles.for_transposing(_extent(rows), _extent(columns))
        across = ceiling(_extent(columns), tile.columns)
        writer.bind(
            rows, writer.span(f"{program} // {code.size(across)} * {tile.rows}", _extent(rows), tile.rows, DOWN)
        )
        first = f"{program} % {code.size(across)} * {tile.columns}"
        writer.bind(columns, writer.span(first, _extent(columns), tile.columns, ACROSS))
        programs = ceiling(_extent(rows), tile.rows) * across
    for place in _effects(loops):
        _finish(writer, place)
    return Body(code, programs, tile)


def _axis_read_across(loops: Loops) -> Axis | None:
    if len(loops.axes) < 2 or tiles.expected(loops.axes[-1].extent) < _SHORTEST_SIDE:
        return None
    accesses = (term.at for term in loops.terms if isinstance(term, kernel.Load | kernel.Store))
    strided = [at for at in accesses if stride_along(at, loops.axes[-1]) not in (0, 1, None)]
    long_axes = (axis for axis in loops.axes[:-1] if tiles.expected(axis.extent) >= _SHORTEST_SIDE)
    return next((axis for axis in long_axes if any(stride_along(at, axis) == 1 for at in strided)), None)


def _in_rows(code: Code, loops: Loops, level: int, tile: Tile, folds: Sequence[int] = ()) -> Body:
    """The first so many loops are the rows. A program goes along its rows once for each fold, and once for the rest."""
    writer, rows, columns = (
        TermWriter(code, loops, dict.fromkeys(folds, tile.columns)),
        loops.axes[:level],
        loops.axes[level:],
    )
    writer.bind(rows, writer.span(f"{code.index('tl.program_id(0)')} * {tile.rows}", _extent(rows), tile.rows, DOWN))
    in_rows = [
        place
        for place in _effects(loops)
        if writer.needs[place] <= set(rows) and (not columns or place != len(loops.terms) - 1)
    ]
    for place in _effects(loops):
        writer.hoist(place)
    for place in in_rows:
        _finish(writer, place)
    if columns:
        scans = {place: term for place, term in enumerate(loops.terms) if isinstance(term, kernel.Running)}
        carried = {
            place: code.variable(
                full(operations.identity(term.primitive, term.dtype), term.dtype, (tile.rows, 1)), "carried"
            )
            for place, term in scans.items()
        }
        width = min(tile.columns, tiles.power_of_two(tiles.expected(_extent(columns))))
        with writer.loop(columns, width) as lanes:
            for place, term in scans.items():
                writer.given[place] = _scan(writer, term, carried[place], lanes, (tile.rows, width))
            for place in _effects(loops):
                if place not in in_rows:
                    _finish(writer, place)
    return Body(code, ceiling(_extent(rows), tile.rows), tile)


def _scan(writer: TermWriter, term: kernel.Running, carried: str, lanes: Lanes, shape: tuple[int, int]) -> str:
    code, function = writer.code, operations.combining_function(term.primitive, term.dtype)
    block = code.let(f"tl.broadcast_to({writer.value(term.operands[0])}, {list(shape)})")
    running = code.variable(f"{function}({carried}, tl.associative_scan({block}, 1, {function}))")
    code.line(f"{carried} = {function}({carried}, tl.reduce({block}, 1, {function}, keep_dims=True))")
    return running


def _in_order(code: Code, loops: Loops, hardware: Hardware) -> Body:
    """A scatter whose steps along some axes must not meet."""
    writer, apart = TermWriter(code, loops), [axis for axis in loops.axes if axis not in loops.ordered]
    tile, last = tiles.for_elements(_extent(apart), hardware), len(loops.terms) - 1
    writer.bind(apart, writer.span(f"{code.index('tl.program_id(0)')} * {tile.rows}", _extent(apart), tile.rows, ""))
    with writer.loop([axis for axis in loops.axes if axis in loops.ordered], None):
        writer.store(last)
        code.line("tl.debug_barrier()")
    return Body(code, ceiling(_extent(apart), tile.rows), tile)


def _require(writer: TermWriter, place: int) -> None:
    """Only a failure touches the flag. With details, one program checks everything, so that they are of one place."""
    code, lanes = writer.code, writer.lanes_of(place)
    holds, *details = map(writer.value, writer.terms[place].operands)
    shape = shape_of(lanes)
    flag = code.let(f"tl.broadcast_to(flag, {list(shape)})") if shape else "flag"
    failed = code.variable(f"{all_of(*(one.mask for one in lanes), f'({holds} == 0)')}", "failed")
    if details and lanes:
        places = f"tl.where({failed}, {lanes[-1].name}, {code.size(_extent(writer.loops.axes))})"
        first = f"tl.reduce({places}, 1, lesser, keep_dims=True)"
        failed = code.variable(f"{failed} & ({lanes[-1].name} == {first})", "failed")
    failed = code.variable(f"tl.load({flag}, {failed}, other=1, volatile=True) == 0", "failed")
    barrier = ["tl.debug_barrier()"] * bool(details)
    code.line(
        *barrier, *(syntax.store(f"{flag} + {n}", one, failed) for n, one in enumerate(("failure", *details))), *barrier
    )
