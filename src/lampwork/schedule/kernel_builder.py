"""A kernel under construction. Fusion builds it backwards, so a term is asked for before it is known."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from lampwork.ir.indexing import Index
from lampwork.ir.kernel import STAGING, Apply, Fold, Indexed, Load, Loops, Position, Rounding, Store, Term
from lampwork.ir.nodes import Node, Round, Value
from lampwork.ir.sizes import Axis, Shape, Size, axes_of, estimate, product, substitute
from lampwork.schedule.nests import SHORTEST_INNER_LOOP, even_splits


class KernelBuilder:
    def __init__(self, node: Node, position: int) -> None:
        self.node, self.position = node, position
        self.axes: tuple[Axis, ...] = ()
        self.ordered: frozenset[Axis] = frozenset()
        self.is_epilogue = False
        self.terms: list[Term | None] = []
        self.buffers: list[Value] = []
        self.last = 0
        self.further: dict[Value, int] = {}
        """The stores of any results besides the node's own."""
        self.staged: int | None = None
        """The store of the row that `rounding` takes. It is also the last term, unless the floats are stored too."""
        self.rounding: Round | None = None
        self._enclosing: dict[Axis, Axis | None] = {}
        self._entries: dict[Axis, int] = {}
        """How often each loop is started."""
        self._positions: dict[Axis, int] = {}

    # ---- terms

    def reserve(self) -> int:
        self.terms.append(None)
        return len(self.terms) - 1

    def add(self, term: Term) -> int:
        self.terms.append(term)
        return len(self.terms) - 1

    def buffer(self, owner: Value) -> int:
        if owner not in self.buffers:
            self.buffers.append(owner)
        return self.buffers.index(owner)

    def positions_in(self, size: Size) -> tuple[int, ...]:
        return tuple(self._positions[axis] for axis in sorted(axes_of(size)) if axis in self._positions)

    # ---- axes

    def nest(self, shape: Shape, inside: Index = (), keep_all: bool = False) -> tuple[tuple[Axis, ...], Index]:
        """New loops over a shape, within the loops that an index needs, and the coordinates that they give."""
        enclosing, nest, index = self._innermost(inside), [], list[Size]()
        entries = self.evaluations(inside)
        for extent in shape:
            if extent != 1 or keep_all:
                enclosing = self._new_axis(extent, enclosing)
                self._entries[enclosing] = entries
                entries *= estimate(extent)
                nest.append(enclosing)
            index.append(0 if extent == 1 else nest[-1].expr)
        return tuple(nest), tuple(index)

    def position_from(self, operand: int, limit: Size, inside: Index) -> Size:
        """A coordinate that is read from data."""
        axis = self._new_axis(limit, self._innermost(inside))
        self._positions[axis] = self.add(Position(torch.int64, axis, operands=(operand,)))
        return axis.expr

    def _new_axis(self, extent: Size, enclosing: Axis | None) -> Axis:
        axis = Axis(len(self._enclosing), extent)
        self._enclosing[axis] = enclosing
        return axis

    def _innermost(self, index: Index) -> Axis | None:
        mentioned = (axis for size in index for axis in axes_of(size))
        loops = (self._enclosing[axis] if axis in self._positions else axis for axis in mentioned)
        return max(filter(None, loops), default=None)

    def evaluations(self, index: Index) -> int:
        """How often a term at this index would be computed, once it is hoisted out of the loops that it ignores."""
        axis = self._innermost(index)
        return 1 if axis is None else self._entries[axis] * self._steps_that_matter(axis, index)

    def _steps_that_matter(self, axis: Axis, index: Index) -> int:
        """Fewer than its extent, where `reshape_nests` will split the axis and the index ignores the inner part."""
        if axis not in self.axes or self.is_epilogue or self.ordered:
            return estimate(axis.extent)
        for split, outer, inner in (found for size in index for found in even_splits(size)):
            if split == axis and (axis != self.axes[-1] or estimate(inner) >= SHORTEST_INNER_LOOP):
                within = Axis(len(self._enclosing), inner)
                parts = Axis(within.number + 1, outer).expr * inner + within.expr
                if not any(within in axes_of(substitute(size, {axis: parts})) for size in index):
                    return estimate(outer)
        return estimate(axis.extent)

    def work(self) -> Size:
        folds = [term.axes for term in self.terms if isinstance(term, Fold) and term.axes]
        total: Size = 0
        for nest in (self.axes, *folds):
            axis, steps = nest[-1] if nest else None, list[Size]()
            while axis:
                steps.append(axis.extent)
                axis = self._enclosing[axis]
            total = total + product(steps)
        return total * len(self.terms)

    # ---- the result

    def finish(self, first_buffers: Sequence[Value] = ()) -> tuple[Loops, list[Value]]:
        """Puts each term after its operands, drops copies and repeats, and numbers the buffers by first use."""
        buffers = list(first_buffers)
        places: dict[int, int] = {}
        unique: dict[Term, int] = {}
        stack = [self.last, *self.further.values()] if self.staged is None else [self.staged, self.last]
        while stack:
            term = self.terms[stack[-1]]
            assert term is not None
            if missing := [operand for operand in term.operands if operand not in places]:
                stack += reversed(missing)
                continue
            operands = tuple(places[operand] for operand in term.operands)
            if isinstance(term, Apply) and term.primitive == "copy":
                places[stack.pop()] = operands[0]
                continue
            term = dataclasses.replace(term, operands=operands)
            if isinstance(term, Load | Store) and term.buffer != STAGING:
                if (owner := self.buffers[term.buffer]) not in buffers:
                    buffers.append(owner)
                term = dataclasses.replace(term, buffer=buffers.index(owner))
            places[stack.pop()] = unique.setdefault(term, len(unique))
        rounding = None
        if node := self.rounding:
            scaling = node.operands[1:]
            buffers += (one for one in (node.result, *scaling) if one not in buffers)
            rounding = Rounding(node.activations, buffers.index(node.result), next(map(buffers.index, scaling), None))
        return Loops(self.axes, tuple(unique), self.ordered, rounding), buffers

    @property
    def stores_at(self) -> Size | None:
        term = self.terms[self.last]
        return term.at if isinstance(term, Indexed) else None
