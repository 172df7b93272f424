"""Writes the terms of a kernel as C statements, inside their loops.

A term is a scalar, a vector, or, where `vector.h` has no vector of its dtype, an array with an element for each lane.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from lampwork.ir import kernel
from lampwork.ir.indexing import flatten
from lampwork.ir.kernel import Term
from lampwork.ir.nodes import COMBINERS
from lampwork.ir.primitives import FLOATS, HALVES
from lampwork.ir.sizes import Axis, Size
from lampwork.targets.cpu.emitter import operations, syntax
from lampwork.targets.cpu.emitter.scopes import Scopes
from lampwork.targets.cpu.emitter.syntax import VALUE_TYPES, VECTOR_SUFFIXES, Writer


class Statements:
    def __init__(self, scopes: Scopes, writer: Writer, lanes: int) -> None:
        self.scopes, self.terms, self.out, self.lanes = scopes, scopes.terms, writer, lanes
        self.positions = {t.axis: t.operands[0] for t in self.terms if isinstance(t, kernel.Position)}
        self.live: dict[Axis, str] = {}
        """How many lanes of each open vector loop hold an element."""

    # ---- loops

    def scope(self, axis: Axis | None) -> None:
        for place in self.scopes.inside[axis]:
            self.statement(place, self.terms[place])

    @contextlib.contextmanager
    def loop(self, axis: Axis, start: str = "0", end: str | None = None, aligned: bool = True) -> Iterator[None]:
        """Opens a loop, and writes the terms that belong directly inside it.

        An `aligned` range starts on a whole vector, and ends on one or with the axis.
        """
        name, is_vector = f"i{axis.number}", axis in self.scopes.vector_axes
        is_whole = aligned and isinstance(axis.extent, int) and axis.extent % self.lanes == 0
        end = end or syntax.size(axis.extent)
        self.start_running(axis)
        step = f"{name} += LW_LANES" if is_vector else f"{name}++"
        with self.out.block(f"for (int64_t {name} = {start}; {name} < {end}; {step})"):
            if is_vector:
                self.live[axis] = "LW_LANES" if is_whole else f"n{axis.number}"
                if not is_whole:
                    self.out.line(f"const int64_t n{axis.number} = lw_min(LW_LANES, {end} - {name});")
            self.scope(axis)
            yield

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self.loop(axis))
            yield

    def start_running(self, axis: Axis) -> None:
        for place in self.scopes.inside[axis]:
            if isinstance(term := self.terms[place], kernel.Running):
                self.out.line(f"{VALUE_TYPES[term.dtype]} v{place} = 0;")

    # ---- operands

    def as_vector(self, place: int) -> str:
        if self.scopes.vector_axis(place):
            return f"v{place}"
        return f"lw_splat_mask(v{place})" if self.terms[place].dtype == torch.bool else f"lw_splat(v{place})"

    def as_scalar(self, place: int) -> str:
        """The C for one lane of a term, in a loop whose variable is `lane`."""
        if not self.scopes.vector_axis(place):
            return f"v{place}"
        return f"(v{place}[lane] != 0)" if self.terms[place].dtype == torch.bool else f"v{place}[lane]"

    def address(self, at: Size, by_lane: bool = False) -> str:
        def name(axis: Axis) -> str:
            if axis in self.positions:
                return self.as_scalar(self.positions[axis])
            return f"(i{axis.number} + lane)" if by_lane and axis in self.scopes.vector_axes else f"i{axis.number}"

        return syntax.size(at, name)

    # ---- statements

    def statement(self, place: int, term: Term) -> None:
        axis = self.scopes.vector_axis(place)
        match term:
            case kernel.Position():
                pass
            case kernel.Fold():
                self.fold(place, term)
            case kernel.Store():
                self.store(term, axis)
            case kernel.Require():
                self.require(term, axis)
            case kernel.Running():
                latest = f"v{term.operands[0]}"
                combined = operations.scalar(term.primitive, term.dtype, term.dtype, (f"v{place}", latest))
                self.out.line(f"v{place} = i{self.scopes.loops.axes[-1].number} ? ({combined}) : {latest};")
            case _ if axis is None:
                self.out.line(f"const {VALUE_TYPES[term.dtype]} v{place} = {self.scalar(term)};")
            case _ if expression := self.vector(term, axis):
                self.out.line(f"const {_vector_type(term.dtype)} v{place} = {expression};")
            case _:
                self.lane_by_lane(place, term, axis)

    def scalar(self, term: Term) -> str:
        match term:
            case kernel.Number():
                return syntax.number(term.literal, term.dtype)
            case kernel.IndexValue():
                return self.address(term.at, by_lane=True)
            case kernel.Load():
                return _read(f"{_buffer(term)}[{self.address(term.at, by_lane=True)}]", term.dtype)
        assert isinstance(term, kernel.Apply)
        source = self.terms[term.operands[-1]].dtype
        return operations.scalar(term.primitive, source, term.dtype, list(map(self.as_scalar, term.operands)))

    def vector(self, term: Term, axis: Axis) -> str | None:
        match term:
            case kernel.TileValue():
                return f"lw_load_f32(tile_row + i{axis.number}, LW_LANES)"
            case kernel.Load() if term.dtype in VECTOR_SUFFIXES and self.scopes.stride(term, axis) is not None:
                return self.access("load", term, axis)
            case kernel.Apply():
                source = self.terms[term.operands[-1]].dtype
                return operations.vector(term.primitive, source, term.dtype, list(map(self.as_vector, term.operands)))
        return None

    def access(self, verb: str, term: kernel.Load | kernel.Store, axis: Axis, *value: str) -> str:
        stride = self.scopes.stride(term, axis)
        assert stride is not None
        is_adjacent = stride == 1 or axis.extent == 1
        arguments = [f"&{_buffer(term)}[{self.address(term.at)}]", *([] if is_adjacent else [syntax.size(stride)])]
        function = f"lw_{verb}_{'' if is_adjacent else 'strided_'}{VECTOR_SUFFIXES[term.dtype]}"
        return f"{function}({', '.join([*arguments, *value, self.live[axis]])})"

    def each_lane(self, axis: Axis, statement: str) -> None:
        self.out.line(f"for (int lane = 0; lane < {self.live[axis]}; lane++) {statement};")

    def lane_by_lane(self, place: int, term: Term, axis: Axis) -> None:
        expression = self.scalar(term)
        if term.dtype in VECTOR_SUFFIXES:
            self.out.line(f"{_vector_type(term.dtype)} v{place} = {{0}};")
        else:
            self.out.line(f"{VALUE_TYPES[term.dtype]} v{place}[LW_LANES];")
        statement = f"v{place}[lane] = {f'-(bool)({expression})' if term.dtype == torch.bool else expression}"
        if isinstance(term, kernel.Load):
            self.out.line(f"LW_LOAD_LANES({self.live[axis]}, {statement});")
        else:
            self.each_lane(axis, statement)

    def require(self, term: kernel.Require, axis: Axis | None) -> None:
        condition, *details = map(self.as_scalar, term.operands)
        shown = f"(const int64_t[]){{{', '.join(details)}}}" if details else "NULL"
        test = f"if (!{condition}) lw_fail(call, {len(details)}, {shown});"
        if axis is None:
            self.out.line(test)
            return
        with self.out.block(f"if (lw_any(~{self.as_vector(term.operands[0])} & lw_first_lanes({self.live[axis]})))"):
            self.out.line(f"for (int lane = 0; lane < {self.live[axis]}; lane++) {test}")

    def store(self, term: kernel.Store, axis: Axis | None) -> None:
        computed = torch.float32 if term.dtype in HALVES else term.dtype
        if axis and term.dtype in VECTOR_SUFFIXES and self.scopes.stride(term, axis) is not None:
            value: str | None = self.as_vector(term.operands[0])
            if term.combine and value:
                value = operations.vector(term.combine, computed, computed, (self.access("load", term, axis), value))
            assert value is not None
            self.out.line(f"{self.access('store', term, axis, value)};")
            return
        target, value = f"{_buffer(term)}[{self.address(term.at, by_lane=True)}]", self.as_scalar(term.operands[0])
        if term.combine:
            combined = operations.scalar(term.combine, computed, computed, (_read(target, term.dtype), value))
            value = f"({VALUE_TYPES[computed]})({combined})"
        if term.dtype in HALVES:
            value = f"lw_to_{VECTOR_SUFFIXES[term.dtype]}({value})"
        if axis:
            self.each_lane(axis, f"{target} = {value}")
        else:
            self.out.line(f"{target} = {value};")

    # ---- reductions

    def fold(self, place: int, term: kernel.Fold) -> None:
        total, (operand,) = f"a{place}", term.operands
        accumulator = self.scopes.accumulator(term)
        across = self.scopes.vector_axis(place)
        along = term.axes[-1] if term.axes and term.axes[-1] in self.scopes.vector_axes else None
        if not (accumulator and (across or along)):
            self.scalar_fold(place, term)
            return
        self.out.line(accumulator.declaration.format(total) + ";")
        with self.loops(term.axes):
            value = self.as_vector(operand)
            if along and self.live[along] != "LW_LANES":
                dtype, live = self.terms[operand].dtype, f"lw_first_lanes({self.live[along]})"
                neutral = f"lw_splat{'_mask' if dtype == torch.bool else ''}({accumulator.neutral})"
                value = f"({operations.vector('select', dtype, dtype, (live, value, neutral))})"
            self.out.line(f"{total} = {accumulator.update.format(total, value)};")
        if across:
            self.out.line(f"const {_vector_type(term.dtype)} v{place} = {accumulator.lanes.format(total)};")
        else:
            self.out.line(f"const {VALUE_TYPES[term.dtype]} v{place} = {accumulator.total.format(total)};")

    def scalar_fold(self, place: int, term: kernel.Fold) -> None:
        total, value, dtype = f"a{place}", f"v{term.operands[0]}", self.terms[term.operands[0]].dtype
        primitive = COMBINERS[term.reduction]
        kept = torch.float64 if primitive == "add" and dtype in FLOATS else dtype
        self.out.line(f"{VALUE_TYPES[kept]} {total} = {operations.identity(primitive, kept)};")
        if term.reduction in ("argmax", "argmin"):
            self.out.line(f"int64_t v{place} = 0;")
            position = flatten(tuple(axis.expr for axis in term.axes), tuple(axis.extent for axis in term.axes))
            beats = f"{value} {'>' if primitive == 'maximum' else '<'} {total}"
            beats += f" || ({value} != {value} && {total} == {total})" if dtype in FLOATS else ""
            with self.loops(term.axes):
                self.out.line(f"if ({beats}) {total} = {value}, v{place} = {syntax.size(position)};")
            return
        value = f"({VALUE_TYPES[kept]}){value} * {value}" if term.reduction == "sum_of_squares" else value
        with self.loops(term.axes):
            self.out.line(f"{total} = {operations.scalar(primitive, kept, kept, (total, value))};")
        self.out.line(f"const {VALUE_TYPES[term.dtype]} v{place} = {total};")


def _vector_type(dtype: torch.dtype) -> str:
    return "lw_vi" if dtype == torch.bool else "lw_vf"


def _read(element: str, dtype: torch.dtype) -> str:
    return f"lw_from_{VECTOR_SUFFIXES[dtype]}({element})" if dtype in HALVES else element


def _buffer(term: kernel.Load | kernel.Store) -> str:
    return "staged" if term.buffer == kernel.STAGING else f"b{term.buffer}"
