"""Decides which values are stored, and builds a kernel for each out of those that are not.

The walk goes backwards, so on reaching a value it knows every kernel that wants it and at which index. It can then
see what computing the value in place would repeat, and stores it if that is more than a little.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import LONGEST_INDEX, Index, as_strides, axes, compose
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.primitives import PRIMITIVES
from lampwork.ir.sizes import Size, complexity, dot, estimate, product
from lampwork.passes import kernel, tuned
from lampwork.passes.draft import Draft
from lampwork.passes.epilogues import Epilogue, find_epilogues
from lampwork.passes.freezing import worth_keeping
from lampwork.passes.kernel import Launch, Step, Term
from lampwork.passes.nests import number_axes, reshape_nests
from lampwork.passes.scatters import independent_dimensions, position_limits
from lampwork.passes.splitting import FEWEST_ROWS_TO_SHARE, SMALL_ENOUGH_FOR_ONE_THREAD
from lampwork.passes.writes import Writes

MOST_TERMS = 120
"""The C compiler's time grows faster than a function's length."""
MOST_REPEATS, MOST_COSTLY_REPEATS = 3, 2
"""A norm reads its input three times, and a softmax its exponentials twice."""

_COMPUTED = (nodes.Constant, nodes.Iota, nodes.Elementwise, nodes.View, nodes.Gather, nodes.Reduce)


class Demand(NamedTuple):
    draft: Draft
    at: Index


def fuse(graph: Graph) -> list[Step]:
    fusion = _Fusion(graph)
    for node in reversed(graph.nodes):
        fusion.visit(node)
    return [step for node in graph.nodes if (step := fusion.step_at(node))]


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.writes = graph, Writes(graph)
        self.demands: dict[Value, dict[Demand, int]] = defaultdict(dict)
        self.drafts: dict[Node, Draft] = {}
        self.stored = worth_keeping(graph) | _partial_results(graph)
        self.in_place: dict[Value, Value] = {}
        """For an operand of a tuned kernel, the stored value that it is read from."""
        epilogues = find_epilogues(graph, self.writes)
        self.epilogues = {epilogue.members[-1]: epilogue for epilogue in epilogues}
        self.in_epilogues = {value for epilogue in epilogues for value in epilogue.members[:-1]}
        self.dense = {operand for node in graph.nodes for operand in node.reads_densely}
        self.used = {operand for node in graph.nodes for operand in node.operands}

    # ---- the walk

    def visit(self, node: Node) -> None:
        if node.results and node.result in self.epilogues:
            self.start_epilogue(self.epilogues[node.result])
        elif node.results and node.result in self.in_epilogues:
            self.inline(node.result)
            return
        elif isinstance(node, _COMPUTED):
            if node.result.pinned is None and node.result not in self.stored and self.is_worth_inlining(node):
                self.inline(node.result)
                return
            self.start_loops(node)
        elif isinstance(node, nodes.Scatter):
            self.start_scatter(node)
        elif isinstance(node, nodes.Scan | nodes.Check):
            self.start_loops(node)
        elif isinstance(node, nodes.Attention | nodes.Pack):
            self.read_in_place(node, self.writes.position[node])
        else:
            self.stored.update(node.operands)
        for result in node.results:
            for (draft, index), place in self.demands.pop(result, {}).items():
                at = dot(index, result.strides)
                buffer = draft.buffer(self.writes.owner(result))
                draft.terms[place] = kernel.Load(result.dtype, at, buffer, operands=draft.positions_in(at))

    def demand(self, draft: Draft, value: Value, index: Index) -> int:
        """The place of the term for one element of a value."""
        demands, demand = self.demands[value], Demand(draft, index if value.rank else ())
        if demand not in demands:
            demands[demand] = draft.reserve()
        return demands[demand]

    def inline(self, value: Value) -> None:
        for (draft, index), place in self.demands.pop(value, {}).items():
            draft.terms[place] = self.term(draft, value.node, index)

    def term(self, draft: Draft, node: Node, index: Index) -> Term:
        """One element of a node's result, from its operands."""
        dtype = node.result.dtype
        match node:
            case nodes.Constant():
                return kernel.Number(dtype, repr(node.number))
            case nodes.Iota():
                (at,) = compose((node.formula,), index)
                return kernel.Formula(dtype, at, operands=draft.positions_in(at))
            case nodes.Elementwise():
                operands = tuple(self.demand(draft, operand, index) for operand in node.operands)
                return kernel.Apply(dtype, node.primitive, operands=operands)
            case nodes.View() | nodes.Gather():
                source = self.demand(draft, node.operands[0], self.follow(draft, node, node.operands[1:], index))
                return kernel.Apply(dtype, "copy", operands=(source,))
            case nodes.Reduce():
                nest, inner = draft.nest(node.operands[0].shape[len(index) :], inside=index)
                operand = self.demand(draft, node.operands[0], index + inner)
                return kernel.Fold(dtype, node.reduction, nest, operands=(operand,))
            case nodes.Scan():
                return kernel.Running(dtype, node.primitive, operands=(self.demand(draft, node.operands[0], index),))
        return kernel.TileValue(dtype)

    def follow(
        self, draft: Draft, node: nodes.View | nodes.Gather | nodes.Scatter, positions: tuple[Value, ...], index: Index
    ) -> Index:
        """Where a node's index leads."""
        read = [
            draft.position_from(self.demand(draft, position, index), limit, index)
            for position, limit in zip(positions, position_limits(node, len(index), len(positions)), strict=True)
        ]
        return compose(node.index, (*index, *read))

    # ---- to store, or not

    def is_worth_inlining(self, node: Node) -> bool:
        value, demands = node.result, self.demands[node.result]
        if any(self.would_read_too_late(node, demand) for demand in demands):
            return False
        if isinstance(node, nodes.Constant | nodes.Iota):
            return True
        if isinstance(node, nodes.View):
            if len(demands) >= MOST_REPEATS and len({draft for draft, _ in demands}) == 1 and _is_transposed(node):
                return False  # gathering it once is cheaper
            return all(complexity(*compose(node.index, index)) <= LONGEST_INDEX for _, index in demands)
        if any(len(draft.terms) > MOST_TERMS for draft, _ in demands):
            return False
        if isinstance(node, nodes.Elementwise) and _is_free(node):
            return True
        if len({draft for draft, _ in demands}) > 1:
            return False

        draft = next(iter(demands)).draft
        evaluations = sum(draft.evaluations(index) for _, index in demands)
        elements = max(estimate(value.elements), 1)
        if isinstance(node, nodes.Reduce):
            if len(demands) > 1 or evaluations > elements or draft.is_epilogue or draft.ordered:
                return False
            # Threads share only a kernel's outer loops, and those may be fewer than this reduction's own.
            rows = min(evaluations, estimate(product(axis.extent for axis in draft.axes)))
            work = estimate(draft.work()) + (estimate(node.operands[0].elements) if rows < elements else 0)
            return rows >= FEWEST_ROWS_TO_SHARE or work <= SMALL_ENOUGH_FOR_ONE_THREAD
        is_costly = not isinstance(node, nodes.Elementwise) or PRIMITIVES[node.primitive].costly
        if is_costly and draft.is_epilogue and evaluations < estimate(draft.work()) // len(draft.terms):
            return False  # each tile would compute it again
        repeats = MOST_COSTLY_REPEATS if is_costly else MOST_REPEATS
        return len(demands) <= repeats and evaluations <= elements * len(demands)

    def would_read_too_late(self, node: Node, demand: Demand) -> bool:
        """Whether the kernel that wants a node runs after a write to what the node reads."""
        draft, deadline = demand.draft, self.writes.deadline(node)
        if draft.position != deadline:
            return draft.position > deadline
        # The kernel is that write, which does no harm if each element is read only where it is written.
        target = draft.node.operands[0]
        if draft.ordered or self.graph.inputs_overlap or not isinstance(node, nodes.View | nodes.Elementwise):
            return True
        index = compose(node.index, demand.at) if isinstance(node, nodes.View) else demand.at
        return len(index) != target.rank or dot(index, target.strides) != draft.stores_at

    # ---- kernels

    def start(self, node: Node) -> Draft:
        self.drafts[node] = Draft(node, self.writes.position[node])
        return self.drafts[node]

    def store(self, draft: Draft, value: Value, index: Index, term: int, combine: str | None = None) -> None:
        at, buffer = dot(index, value.strides), draft.buffer(self.writes.owner(value))
        draft.last = draft.add(kernel.Store(value.dtype, at, buffer, combine, operands=(term, *draft.positions_in(at))))

    def start_loops(self, node: Node) -> None:
        draft = self.start(node)
        walked = node.operands[0] if isinstance(node, nodes.Check) else node.result
        is_scan = isinstance(node, nodes.Scan)
        order = range(walked.rank) if is_scan else walked.order
        draft.axes, permuted = draft.nest(tuple(walked.shape[dimension] for dimension in order), keep_all=is_scan)
        index = tuple(permuted[list(order).index(dimension)] for dimension in range(walked.rank))
        draft.ordered = frozenset(draft.axes[-1:] if is_scan else ())
        if isinstance(node, nodes.Check):
            operands = tuple(self.demand(draft, operand, index) for operand in node.operands)
            draft.last = draft.add(kernel.Require(torch.bool, operands=operands))
        else:
            self.store(draft, walked, index, draft.add(self.term(draft, node, index)))

    def start_scatter(self, node: nodes.Scatter) -> None:
        draft = self.start(node)
        base, updates, *positions = node.operands
        self.stored.add(base)
        independent = independent_dimensions(node)
        order = list(range(updates.rank))
        if len(independent) == updates.rank:
            order = list(independent)
        draft.axes, permuted = draft.nest(tuple(updates.shape[dimension] for dimension in order))
        index = tuple(permuted[order.index(dimension)] for dimension in range(updates.rank))
        draft.ordered = frozenset(axis for axis in draft.axes if index.index(axis.expr) not in independent)
        target = self.follow(draft, node, tuple(positions), index)
        self.store(draft, node.result, target, self.demand(draft, updates, index), node.combine)

    def start_epilogue(self, epilogue: Epilogue) -> None:
        result = epilogue.members[-1]
        draft = self.start(result.node)
        draft.is_epilogue = True
        draft.axes, _ = draft.nest(epilogue.tile_shape, keep_all=True)
        self.store(draft, result, epilogue.index, draft.add(self.term(draft, result.node, epilogue.index)))
        self.read_in_place(epilogue.anchor, draft.position)

    def read_in_place(self, node: Node, position: int) -> None:
        """Has the operands of a tuned kernel stored, or better, what they are views of."""
        for operand in node.operands:
            is_view = isinstance(operand.node, nodes.View) and position < self.writes.deadline(operand.node)
            is_view = is_view and operand not in self.dense
            if is_view and self.in_place.get(operand) is not operand and tuned.can_read_through(operand):
                self.in_place[operand] = operand.node.operands[0]
            else:
                self.in_place[operand] = operand
            self.stored.add(self.in_place[operand])

    # ---- the result

    def step_at(self, node: Node) -> Step | None:
        operands = tuned.Operands(self.in_place, self.writes)
        if isinstance(node, nodes.HostCall | nodes.ReadSize | nodes.Return):
            return node
        if isinstance(node, nodes.Attention):
            return tuned.attention(node, operands, self.used)
        if isinstance(node, nodes.Pack):
            return tuned.pack(node, operands)
        if isinstance(node, nodes.Sort):
            return tuned.sort(node, self.writes)
        if node not in self.drafts:
            return None
        draft = self.drafts[node]
        work: Size = draft.work()
        written = tuple(self.writes.owner(result) for result in node.results)
        if draft.is_epilogue:
            anchor = self.epilogues[node.result].anchor
            first, second = map(operands.strided, anchor.operands)
            loops, buffers = draft.finish(operands.buffers)
            fused, products = tuned.with_epilogue(anchor, first, second, number_axes(loops))
            return Launch(fused, tuple(buffers), written, work + products, anchor.origin)
        loops, buffers = draft.finish()
        check = node if isinstance(node, nodes.Check) else None
        return Launch(reshape_nests(loops), tuple(buffers), written, work, node.origin, check)


def _partial_results(graph: Graph) -> set[Value]:
    """Inlining these would undo `split_reductions`."""
    reduced = (node.operands[0] for node in graph.nodes if isinstance(node, nodes.Reduce))
    return {value for value in reduced if isinstance(value.node, nodes.Reduce)}


def _is_transposed(view: nodes.View) -> bool:
    source, shape = view.operands[0], view.result.shape
    strided = as_strides(dot(view.index, source.strides), axes(shape))
    if not (strided and shape and source.elements == view.result.elements):
        return False
    last = view.result.order[-1]
    return shape[last] != 1 and strided[0][last] not in (0, 1, 2)


def _is_free(node: nodes.Elementwise) -> bool:
    """Whether the operand is no dearer to read than the result would be."""
    if node.primitive == "cast":
        return node.operands[0].dtype.itemsize < node.result.dtype.itemsize or not node.result.rank
    return node.primitive in ("copy", "bitcast")
