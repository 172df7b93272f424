"""Reshapes a kernel's loops so that its addresses are plain and its inner loops long."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from lampwork.ir.indexing import as_strides, memory_order
from lampwork.ir.kernel import Fold, Indexed, Load, Loops, Position, Require, Running, Store, Term, TileValue
from lampwork.ir.sizes import (
    Atom,
    Axis,
    Quotient,
    Size,
    as_atom,
    atoms_of,
    axes_of,
    divide_exactly,
    estimate,
    stride_along,
    substitute,
)

SHORTEST_INNER_LOOP = 8
_CACHED_KERNELS = 1 << 12


@lru_cache(_CACHED_KERNELS)
def reshape_nests(loops: Loops) -> Loops:
    """
    for i < 6: x[i // 3] + y[i]        ->   for a < 2: for b < 3: x[a] + y[3a + b]
    for i < 4: for j < 5: x[5i + j]    ->   for k < 20: x[k]
    """
    while changed := _split_one(loops):
        loops = changed
    loops = dataclasses.replace(loops, terms=tuple(_in_memory_order(term, loops) for term in loops.terms))
    while changed := _merge_one(loops):
        loops = changed
    return number_axes(loops)


def number_axes(loops: Loops) -> Loops:
    """Numbers the axes from 0, so that one inside another has the higher number."""
    order = [axis for nest in nests(loops) for axis in nest]
    order += [term.axis for term in loops.terms if isinstance(term, Position)]
    renamed = {axis: Axis(number, axis.extent) for number, axis in enumerate(order)}
    return _rewrite(
        loops, {old: new.expr for old, new in renamed.items()}, {old: [new] for old, new in renamed.items()}
    )


def nests(loops: Loops) -> list[tuple[Axis, ...]]:
    return [loops.axes, *(term.axes for term in reversed(loops.terms) if isinstance(term, Fold))]


def needed_loops(loops: Loops) -> list[frozenset[Axis]]:
    """The loops that each term's value depends on. A further result may be one for each row."""
    looped = frozenset(axis for nest in nests(loops) for axis in nest)
    found: list[frozenset[Axis]] = []
    for term in loops.terms:
        needs = frozenset[Axis]().union(*(found[operand] for operand in term.operands))
        is_main = term is loops.terms[-1] or loops.rounding is not None
        if isinstance(term, Running | TileValue) or (isinstance(term, Store | Require) and is_main):
            needs = frozenset(loops.axes)
        elif isinstance(term, Indexed):
            needs |= axes_of(term.at) & looped
        elif isinstance(term, Fold):
            needs -= set(term.axes)
        found.append(needs)
    return found


def even_splits(size: Size) -> Iterator[tuple[Axis, Size, Size]]:
    """Each axis that is divided by a factor of its extent, with the extents of the two loops that would spare that."""
    for atom in atoms_of(size):
        if isinstance(atom, Quotient) and isinstance(axis := as_atom(atom.operands[0]), Axis):
            inner = atom.operands[1]
            if not axes_of(inner) and (outer := divide_exactly(axis.extent, inner)) is not None:
                yield axis, outer, inner


def _addresses(loops: Loops) -> list[Size]:
    return [term.at for term in loops.terms if isinstance(term, Indexed)]


def _fresh_number(loops: Loops) -> int:
    positions = (term.axis for term in loops.terms if isinstance(term, Position))
    return 1 + max(axis.number for axis in (*positions, *(axis for nest in nests(loops) for axis in nest)))


def _scanned_axis(loops: Loops) -> Axis | None:
    return loops.axes[-1] if any(isinstance(term, Running) for term in loops.terms) else None


def _split_one(loops: Loops) -> Loops | None:
    looped = {axis: axis == nest[-1] for nest in nests(loops) for axis in nest if axis != _scanned_axis(loops)}
    for address in _addresses(loops):
        for axis, outer_extent, inner_extent in even_splits(address):
            if axis in looped and not (looped[axis] and estimate(inner_extent) < SHORTEST_INNER_LOOP):
                number = _fresh_number(loops)
                outer, inner = Axis(number, outer_extent), Axis(number + 1, inner_extent)
                return _rewrite(loops, {axis: outer.expr * inner_extent + inner.expr}, {axis: [outer, inner]})
    return None


def _in_memory_order(term: Term, loops: Loops) -> Term:
    """A fold that gives no position may take its steps in any order, so it follows the first thing that it reads."""
    if not isinstance(term, Fold) or term.reduction in ("argmax", "argmin"):
        return term
    for load in loops.terms:
        if (
            isinstance(load, Load)
            and axes_of(load.at).issuperset(term.axes)
            and (layout := as_strides(load.at, term.axes))
        ):
            return dataclasses.replace(term, axes=tuple(term.axes[place] for place in memory_order(layout[0])))
    return term


def _merge_one(loops: Loops) -> Loops | None:
    def runs_on(address: Size, outer: Axis, inner: Axis) -> bool:
        step = stride_along(address, inner)
        return step is not None and stride_along(address, outer) == step * inner.extent

    for nest in nests(loops):
        for outer, inner in pairwise(nest):
            if inner == _scanned_axis(loops) or (outer in loops.ordered) != (inner in loops.ordered):
                continue
            if all(runs_on(address, outer, inner) for address in _addresses(loops)):
                merged = Axis(_fresh_number(loops), outer.extent * inner.extent)
                return _rewrite(loops, {outer: 0, inner: merged.expr}, {outer: [], inner: [merged]})
    return None


def _rewrite(loops: Loops, values: Mapping[Axis, Size], successors: Mapping[Axis, Sequence[Axis]]) -> Loops:
    table: dict[Atom, Size] = {**values}  # type: ignore[dict-item]

    def replace_axes(nest: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(new for old in nest for new in successors.get(old, [old]))

    def replace_term(term: Term) -> Term:
        if isinstance(term, Indexed):
            return dataclasses.replace(term, at=substitute(term.at, table))
        if isinstance(term, Fold):
            return dataclasses.replace(term, axes=replace_axes(term.axes))
        if isinstance(term, Position):
            return dataclasses.replace(term, axis=replace_axes([term.axis])[0])
        return term

    terms = tuple(map(replace_term, loops.terms))
    return Loops(replace_axes(loops.axes), terms, frozenset(replace_axes(tuple(loops.ordered))), loops.rounding)
