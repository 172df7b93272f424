"""Where in a loop nest each term is computed, and which loops step a vector at a time."""

from __future__ import annotations

from collections import defaultdict

import torch

from lampwork.ir.kernel import Apply, Fold, Indexed, Load, Loops, Running, Store, Term
from lampwork.ir.sizes import Axis, Size, axes_of, estimate, stride_along
from lampwork.schedule.nests import SHORTEST_INNER_LOOP, needed_loops
from lampwork.targets.cpu.emitter import operations
from lampwork.targets.cpu.emitter.syntax import VECTOR_SUFFIXES


class Scopes:
    def __init__(self, loops: Loops, is_epilogue: bool = False) -> None:
        self.loops, self.terms = loops, loops.terms
        self.needs = needed_loops(loops)
        self.inside: dict[Axis | None, list[int]] = defaultdict(list)
        """The terms that belong directly inside each loop, and outside them all."""
        for place, needs in enumerate(self.needs):
            self.inside[max(needs, default=None)].append(place)

        self.vector_axes: set[Axis] = set()
        if loops.axes and (is_epilogue or (self._lanes_are_apart(loops.axes[-1]) and self._pays(loops.axes[-1]))):
            self.vector_axes.add(loops.axes[-1])
        for place, term in reversed(list(enumerate(self.terms))):
            is_scalar_fold = isinstance(term, Fold) and term.axes and self.vector_axis(place) is None
            if is_scalar_fold and isinstance(term, Fold) and self.accumulator(term) and self._pays(term.axes[-1]):
                self.vector_axes.add(term.axes[-1])

    def vector_axis(self, place: int) -> Axis | None:
        """The axis that a term has a lane for each step of, unless it is a scalar."""
        return next(iter(self.needs[place] & self.vector_axes), None)

    def accumulator(self, fold: Fold) -> operations.Accumulator | None:
        return operations.ACCUMULATORS.get((fold.reduction, self.terms[fold.operands[0]].dtype))

    def _lanes_are_apart(self, axis: Axis) -> bool:
        """Neighbouring steps of an ordered axis can still be taken together, if they write to different places."""
        last = self.terms[-1]
        if axis not in self.loops.ordered or not isinstance(last, Store):
            return True
        stride = self.stride(last, axis)
        return isinstance(stride, int) and stride != 0 and not any(isinstance(term, Running) for term in self.terms)

    def _pays(self, axis: Axis) -> bool:
        moving = [term for term, needs in zip(self.terms, self.needs, strict=True) if axis in needs]
        for fold in moving:
            if isinstance(fold, Fold) and not self._runs_across(fold, axis):
                return False
        if any(
            isinstance(term, Apply) and operations.is_slow_on_scalars(term.primitive, term.dtype) for term in moving
        ):
            return True
        in_vectors = sum(self._has_vector_form(term, axis) for term in moving)
        return in_vectors > len(moving) - in_vectors

    def _runs_across(self, fold: Fold, axis: Axis) -> bool:
        """Whether a fold should keep a lane for each step of an outer axis, rather than for each of its own."""
        if not self.accumulator(fold) or fold.dtype not in VECTOR_SUFFIXES:
            return False
        if not fold.axes or estimate(fold.axes[-1].extent) < SHORTEST_INNER_LOOP:
            return True
        own = fold.axes[-1]
        loads = [term.at for term in self.terms if isinstance(term, Load) and own in axes_of(term.at)]
        return sum(stride_along(at, axis) == 1 for at in loads) > sum(stride_along(at, own) == 1 for at in loads)

    def _has_vector_form(self, term: Term, axis: Axis) -> bool:
        if isinstance(term, Apply):
            source = self.terms[term.operands[-1]].dtype
            return operations.vector(term.primitive, source, term.dtype, ("",) * len(term.operands)) is not None
        if isinstance(term, Load | Store):
            return term.dtype in VECTOR_SUFFIXES and self.stride(term, axis) in (1, 2)
        return term.dtype in (torch.float32, torch.bool)

    def stride(self, term: Indexed, axis: Axis) -> Size | None:
        positions = term.operands[1:] if isinstance(term, Store) else term.operands
        return None if any(axis in self.needs[position] for position in positions) else stride_along(term.at, axis)
