"""Writes a kernel's terms, each on a tile of the smallest shape and outside every loop that it does not need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from lampwork.ir import kernel
from lampwork.ir.indexing import unflatten
from lampwork.ir.kernel import Fold, Indexed, Loops
from lampwork.ir.nodes import COMBINERS
from lampwork.ir.primitives import widened
from lampwork.ir.sizes import Axis, Size, axes_of, product
from lampwork.schedule.nests import needed_loops
from lampwork.targets.triton.emitter import operations, syntax
from lampwork.targets.triton.emitter.syntax import ACROSS, Code, all_of, full
from lampwork.targets.triton.tiles import power_of_two

_MOST_UNROLLED_STEPS = 9
_PAST_ANY_POSITION = 1 << 62


class Lanes(NamedTuple):
    """A coordinate, on a tile."""

    name: str
    shape: tuple[int, ...] = ()
    mask: str | None = None
    """Which of its values are in range."""


def shape_of(lanes: Sequence[Lanes]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(one.shape for one in lanes if one.shape), strict=True)))


class TermWriter:
    def __init__(self, code: Code, loops: Loops, tiled_folds: Mapping[int, int] | None = None) -> None:
        """`tiled_folds` has the width of those that take the columns of the tile. Others go a step at a time."""
        self.code, self.loops, self.terms, self.needs = code, loops, loops.terms, needed_loops(loops)
        self.tiled_folds = tiled_folds or {}
        self.lanes: dict[Axis, Lanes] = {}
        self.given: dict[int, str] = {}
        """The terms that the caller has computed."""

    # ---- loops

    def bind(self, axes: Sequence[Axis], lanes: Lanes) -> None:
        """Gives some axes their coordinates, from one that counts through them all."""
        extents = tuple(axis.extent for axis in axes)
        flat = Axis(-1, product(extents))
        self.code.axes[flat] = lanes.name
        coordinates = (flat.expr,) if len(axes) == 1 else unflatten(flat.expr, extents)
        for axis, coordinate in zip(axes, coordinates, strict=True):
            text = self.code.index("0") if coordinate == 0 else self.code.size(coordinate)
            self.code.axes[axis], self.lanes[axis] = self.code.let(text, "i"), lanes

    def span(self, start: str, extent: Size, block: int, orientation: str) -> Lanes:
        index = self.code.let(
            f"{start} + " * (start != "0") + f"{self.code.index(f'tl.arange(0, {block})')}{orientation}", "i"
        )
        shape = (block,) if not orientation else (1, block) if orientation == ACROSS else (block, 1)
        return Lanes(index, shape, self.code.below(index, extent, block))

    @contextlib.contextmanager
    def loop(self, axes: Sequence[Axis], width: int | None) -> Iterator[Lanes]:
        """Goes through some axes, with a column of the tile for each of `width` steps, or else one at a time."""
        code, extent = self.code, product(axis.extent for axis in axes)
        with contextlib.ExitStack() as stack:
            start = "0"
            if not (isinstance(extent, int) and 0 < extent <= (width or 1)):
                is_short = not width and isinstance(extent, int) and extent <= _MOST_UNROLLED_STEPS
                steps = f"{'tl.static_range' if is_short else 'range'}(0, {code.size(extent)}, {width or 1})"
                stack.enter_context(code.block(f"for {(start := code.new_name('step'))} in {steps}"))
            self.bind(
                axes,
                lanes := self.span(start, extent, width, ACROSS) if width else Lanes(code.let(code.index(start), "i")),
            )
            yield lanes
        for axis in axes:
            del self.lanes[axis]

    def hoist(self, place: int) -> None:
        """Computes all of a term that can be computed here."""
        waiting, seen = [place], {place}
        while waiting:
            term = self.terms[place := waiting.pop()]
            if self.needs[place] <= self.lanes.keys() and not isinstance(term, kernel.Store | kernel.Require):
                self.value(place)
            elif not _is_empty(term):
                waiting += (operand for operand in term.operands if operand not in seen)
                seen.update(term.operands)

    def lanes_of(self, place: int) -> list[Lanes]:
        return [self.lanes[axis] for axis in sorted(self.needs[place])]

    # ---- terms

    def value(self, place: int) -> str:
        if place in self.given:
            return self.given[place]
        if place not in self.code.known:
            self.code.known[place] = self.code.let(self._expression(place))
        return self.code.known[place]

    def _expression(self, place: int) -> str:
        code = self.code
        match term := self.terms[place]:
            case kernel.Number():
                return full(syntax.parse_number(term.literal), term.dtype)
            case kernel.Apply():
                operands = list(map(self.value, term.operands))
                return operations.apply(term.primitive, self.terms[term.operands[-1]].dtype, term.dtype, operands)
            case kernel.Position():
                return code.index(self.value(term.operands[0]))
            case kernel.IndexValue():
                self._bind_positions(term)
                return full(term.at, torch.int64) if isinstance(term.at, int) else code.size(term.at, as_int64=True)
            case kernel.Load():
                # A bad index is reported late, so it must not give what could pass for a result meanwhile.
                other = 'float("nan")' if term.operands and term.dtype.is_floating_point else "0"
                loaded = syntax.load(*self.access(place, term.buffer), other)
                return f"{loaded} != 0" if term.dtype == torch.bool else loaded
            case kernel.Fold():
                return self._fold(place, term)
        raise AssertionError(term)

    def _bind_positions(self, term: Indexed) -> list[int]:
        positions = list(term.operands[isinstance(term, kernel.Store) :])
        for place in positions:
            position = self.terms[place]
            assert isinstance(position, kernel.Position)
            self.code.axes[position.axis] = self.value(place)
        return positions

    def access(self, place: int, buffer: int) -> tuple[str, str | None]:
        """The pointers of a load or a store, and their mask. No position that is out of range gets past it."""
        code, term, lanes = self.code, self.terms[place], self.lanes_of(place)
        assert isinstance(term, Indexed)
        masks = [one.mask for one in lanes]
        for position in (self.terms[one] for one in self._bind_positions(term)):
            assert isinstance(position, kernel.Position)
            read = self.value(position.operands[0])
            masks.append(code.let(f"({read} >= 0) & ({read} < {code.size(position.axis.extent)})", "mask"))
        pointer, shape = f"p{buffer}" + f" + {code.size(term.at)}" * (term.at != 0), shape_of(lanes)
        if shape != shape_of([self.lanes[axis] for axis in axes_of(term.at) if axis in self.lanes]) or term.operands:
            pointer = f"tl.broadcast_to({pointer}, {list(shape)})" if shape else pointer
        return pointer, all_of(*masks)

    def _fold(self, place: int, fold: Fold) -> str:
        code, (operand,), width = self.code, fold.operands, self.tiled_folds.get(place)
        source, primitive = self.terms[operand].dtype, COMBINERS[fold.reduction]
        dtype = fold.dtype if fold.is_wide else source
        if _is_empty(fold):
            return full(operations.identity(primitive, fold.dtype), fold.dtype)
        extent = product(axis.extent for axis in fold.axes)
        width = min(width, power_of_two(extent)) if width and isinstance(extent, int) else width
        shape = shape_of([*self.lanes_of(place), Lanes("", (1, width) if width else ())])
        finds_place = fold.reduction in ("argmax", "argmin")
        function = operations.combining_function(primitive, dtype)
        function = {"argmax": "first_greatest", "argmin": "first_least"}.get(fold.reduction, function)

        self.hoist(operand)
        totals = [code.variable(full(operations.identity(primitive, dtype), dtype, shape), "total")]
        totals += [code.variable(full(_PAST_ANY_POSITION, torch.int64, shape), "place")] if finds_place else []
        with self.loop(fold.axes, width) as lanes:
            value = code.let(operations.cast(self.value(operand), source, dtype))
            value = code.let(f"{value} * {value}") if fold.reduction == "sum_of_squares" else value
            updated = [code.new_name("next") for _ in totals]
            step = [value, f"{lanes.name}.to(tl.int64)"][: len(totals)]
            code.line(f"{', '.join(updated)} = {function}({', '.join(totals + step)})")
            for total, new in zip(totals, updated, strict=True):
                code.line(f"{total} = " + (f"tl.where({lanes.mask}, {new}, {total})" if lanes.mask else new))
        result = totals[-1]
        if width:
            reduced = f"({', '.join(totals)})" if finds_place else result
            column = f"tl.reduce({reduced}, 1, {function}, keep_dims=True)"
            scalar = f"tl.reduce(tl.reduce({reduced}, 1, {function}), 0, {function})"
            result = code.let((column if self.needs[place] else scalar) + "[1]" * finds_place)
        return result if finds_place else operations.cast(result, dtype, fold.dtype)

    # ---- effects

    def store(self, place: int, is_atomic: bool = False) -> None:
        term = self.terms[place]
        assert isinstance(term, kernel.Store)
        code, value = self.code, self.value(term.operands[0])
        pointer, mask = self.access(place, term.buffer)
        if is_atomic:
            code.line(f'tl.atomic_add({pointer}, {value}, {mask}, sem="relaxed")')
            return
        if term.combine:
            wide = widened(term.dtype)
            old = code.variable(syntax.load(pointer, mask) + " != 0" * (term.dtype == torch.bool))
            operands = [operations.cast(one, term.dtype, wide) for one in (old, value)]
            value = code.variable(operations.apply(term.combine, wide, wide, operands))
            code.line("tl.debug_barrier()")  # several threads may read one element
        code.line(syntax.store(pointer, f"{value}.to(tl.uint8)" if term.dtype == torch.bool else value, mask))


def _is_empty(term: kernel.Term) -> bool:
    return isinstance(term, Fold) and any(axis.extent == 0 for axis in term.axes)
