"""Decides which values are stored, and builds a kernel for each out of those that are not.

The walk goes backwards, so on reaching a value it knows every kernel that wants it and at which index. It can then
see what computing the value in place would repeat, and stores it if that is more than a little.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from lampwork.ir import kernel, nodes
from lampwork.ir.indexing import LONGEST_INDEX, Index, as_strides, axes, compose, dense_order
from lampwork.ir.kernel import Launch, ScheduleItem, Term
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.primitives import PRIMITIVES
from lampwork.ir.sizes import Axis, Size, at_most, axes_of, complexity, dot, estimate, product
from lampwork.ir.views import can_read_through
from lampwork.schedule import tuned
from lampwork.schedule.costs import Costs
from lampwork.schedule.epilogues import Epilogue, find_epilogues
from lampwork.schedule.kernel_builder import KernelBuilder
from lampwork.schedule.nests import number_axes, reshape_nests
from lampwork.schedule.passes.freezing import worth_keeping
from lampwork.schedule.rounding import find_roundings
from lampwork.schedule.scatters import independent_dimensions, position_limits
from lampwork.schedule.writes import Writes

_COMPUTED = (nodes.Constant, nodes.Iota, nodes.Elementwise, nodes.View, nodes.Gather, nodes.Reduce)
_TAKING_STRIDES = (
    nodes.Attention,
    nodes.PagedAttention,
    nodes.StorePages,
    nodes.PlainMatmul,
    nodes.Pack,
    nodes.Quantize,
)
_MANY_STEPS = 64


class Demand(NamedTuple):
    builder: KernelBuilder
    at: Index


def fuse(graph: Graph, costs: Costs) -> list[ScheduleItem]:
    fusion = _Fusion(graph, costs)
    for node in reversed(graph.nodes):
        fusion.visit(node)
    return [step for node in graph.nodes if (step := fusion.step_at(node))]


class _Fusion:
    def __init__(self, graph: Graph, costs: Costs) -> None:
        self.graph, self.writes, self.costs = graph, Writes(graph), costs
        self.demands: dict[Value, dict[Demand, int]] = defaultdict(dict)
        self.builders: dict[Node, KernelBuilder] = {}
        self.stored = dict.fromkeys(worth_keeping(graph) | _partial_results(graph), 0)
        """The values that must be in memory, each with the position by which it must be there."""
        self.in_place: dict[Value, Value] = {}
        """For an operand of a tuned kernel, the stored value that it is read from."""
        epilogues = find_epilogues(graph, self.writes, costs.longest_epilogue)
        self.epilogues = {epilogue.members[-1]: epilogue for epilogue in epilogues}
        self.in_epilogues = {value for epilogue in epilogues for value in epilogue.members[:-1]}
        self.roundings = find_roundings(graph, self.epilogues, self.writes)
        self.dense = {operand for node in graph.nodes for operand in node.reads_densely}
        self.used = {operand for node in graph.nodes for operand in node.operands}

    # ---- the walk

    def visit(self, node: Node) -> None:
        if node.results and node.result in self.epilogues:
            self.start_epilogue(self.epilogues[node.result])
        elif node.results and node.result in self.in_epilogues:
            self.inline(node.result)
            return
        elif node.results and node.result in self.roundings:
            self.start_rounding(node)
        elif isinstance(node, _COMPUTED):
            demands = self.demands[node.result]
            if node.result.pinned is None and node.result not in self.stored and self.is_worth_inlining(node, demands):
                self.inline(node.result)
                return
            if first_use := self.use_that_can_store(node):
                self.store_at(first_use, node)
            else:
                self.start_loops(node)
        elif isinstance(node, nodes.Scatter):
            self.start_scatter(node)
        elif isinstance(node, nodes.Scan | nodes.Check):
            self.start_loops(node)
        elif isinstance(node, _TAKING_STRIDES):
            self.read_in_place(node, self.writes.position[node])
        elif isinstance(node, nodes.Round):
            self.keep(node.operands[1:], self.writes.position[node])
        else:
            self.keep(node.operands, self.writes.position[node])
        for result in node.results:
            for (builder, index), place in self.demands.pop(result, {}).items():
                at = dot(index, result.strides)
                buffer = builder.buffer(self.writes.owner(result))
                builder.terms[place] = kernel.Load(result.dtype, at, buffer, operands=builder.positions_in(at))

    def keep(self, values: Iterable[Value], position: int) -> None:
        for value in values:
            self.stored[value] = min(position, self.stored.get(value, position))

    def demand(self, builder: KernelBuilder, value: Value, index: Index) -> int:
        """The place of the term for one element of a value."""
        demands, demand = self.demands[value], Demand(builder, index if value.rank else ())
        if demand not in demands:
            demands[demand] = builder.reserve()
        return demands[demand]

    def inline(self, value: Value) -> None:
        for (builder, index), place in self.demands.pop(value, {}).items():
            builder.terms[place] = self.term(builder, value.node, index)

    def term(self, builder: KernelBuilder, node: Node, index: Index) -> Term:
        """One element of a node's result, from its operands."""
        dtype = node.result.dtype
        match node:
            case nodes.Constant():
                return kernel.Number(dtype, repr(node.number))
            case nodes.Iota():
                (at,) = compose((node.formula,), index)
                return kernel.IndexValue(dtype, at, operands=builder.positions_in(at))
            case nodes.Elementwise():
                operands = tuple(self.demand(builder, operand, index) for operand in node.operands)
                return kernel.Apply(dtype, node.primitive, operands=operands)
            case nodes.View() | nodes.Gather():
                source = self.demand(builder, node.operands[0], self.follow(builder, node, node.operands[1:], index))
                return kernel.Apply(dtype, "copy", operands=(source,))
            case nodes.Reduce():
                nest, inner = builder.nest(node.operands[0].shape[len(index) :], inside=index)
                operand = self.demand(builder, node.operands[0], index + inner)
                return kernel.Fold(dtype, node.reduction, nest, node.is_wide, operands=(operand,))
            case nodes.Scan():
                return kernel.Running(dtype, node.primitive, operands=(self.demand(builder, node.operands[0], index),))
        return kernel.TileValue(dtype)

    def follow(
        self,
        builder: KernelBuilder,
        node: nodes.View | nodes.Gather | nodes.Scatter,
        positions: tuple[Value, ...],
        index: Index,
    ) -> Index:
        """Where a node's index leads."""
        read = [
            builder.position_from(self.demand(builder, position, index), limit, index)
            for position, limit in zip(positions, position_limits(node, len(index), len(positions)), strict=True)
        ]
        return compose(node.index, (*index, *read))

    # ---- to store, or not

    def is_worth_inlining(self, node: Node, demands: Collection[Demand]) -> bool:
        value = node.result
        if any(self.would_read_too_late(node, demand) for demand in demands):
            return False
        if isinstance(node, nodes.Constant | nodes.Iota):
            return True
        if isinstance(node, nodes.View):
            if (
                len(demands) >= self.costs.most_repeats
                and len({builder for builder, _ in demands}) == 1
                and _is_transposed(node)
            ):
                return False  # gathering it once is cheaper
            return all(complexity(*compose(node.index, index)) <= LONGEST_INDEX for _, index in demands)
        if any(len(builder.terms) > self.costs.most_terms for builder, _ in demands):
            return False
        if isinstance(node, nodes.Elementwise) and _is_free(node):
            return True
        if len({builder for builder, _ in demands}) > 1:
            return self.costs.spare_evaluations > 0 and _is_nearly_free(node)

        builder = next(iter(demands)).builder
        evaluations = sum(builder.evaluations(index) for _, index in demands) * self.steps_between(node, builder.node)
        elements = max(estimate(value.elements), 1)
        if isinstance(node, nodes.Reduce):
            if len(demands) > 1 or evaluations > elements or builder.is_epilogue or builder.ordered:
                return False
            # Threads share only a kernel's outer loops, and those may be fewer than this reduction's own.
            rows = min(evaluations, estimate(product(axis.extent for axis in builder.axes)))
            work = estimate(builder.work()) + (estimate(node.operands[0].elements) if rows < elements else 0)
            return rows >= self.costs.fewest_rows_to_share or work <= self.costs.most_work_for_one_thread
        is_costly = not isinstance(node, nodes.Elementwise) or PRIMITIVES[node.primitive].costly
        if len(demands) > (self.costs.most_costly_repeats if is_costly else self.costs.most_repeats):
            return False
        if evaluations < self.costs.spare_evaluations:
            return True
        if is_costly and builder.is_epilogue and evaluations < estimate(builder.work()) // len(builder.terms):
            return False  # each tile would compute it again
        return evaluations <= elements * len(demands) * (1 if is_costly else self.costs.cheap_repeats)

    def use_that_can_store(self, node: Node) -> Demand | None:
        """Where the first kernel to use a value could compute all of it, and store it for the others."""
        value, demands = node.result, self.demands[node.result]
        if self.costs.most_results == 1 or not demands:
            return None
        first = min((builder for builder, _ in demands), key=lambda builder: builder.position)
        if (
            first.is_epilogue
            or not isinstance(first.node, _COMPUTED)
            or len(first.further) + 1 == self.costs.most_results
        ):
            return None
        if (
            self.stored.get(value, math.inf) <= first.position
            or self.writes.loops[first.node] != self.writes.loops[node]
        ):
            return None
        own = [demand for demand in demands if demand.builder is first]
        whole = (demand for demand in own if _visits_each_once(first.axes, dot(demand.at, value.strides), value))
        return next(whole, None) if self.is_worth_inlining(node, own) else None

    def steps_between(self, node: Node, user: Node) -> int:
        """How often a user runs for each time that a node does."""
        loops = self.writes.loops[user][len(self.writes.loops[node]) :]
        return math.prod(_MANY_STEPS if loop.count is None else max(estimate(loop.count), 1) for loop in loops)

    def would_read_too_late(self, node: Node, demand: Demand) -> bool:
        """Whether the kernel that wants a node runs after a write to what the node reads."""
        builder, deadline = demand.builder, self.writes.deadline(node)
        if builder.position != deadline:
            return builder.position > deadline
        # The kernel is that write, which does no harm if each element is read only where it is written.
        target = builder.node.operands[0]
        if builder.ordered or self.graph.inputs_overlap or not isinstance(node, nodes.View | nodes.Elementwise):
            return True
        index = compose(node.index, demand.at) if isinstance(node, nodes.View) else demand.at
        return len(index) != target.rank or dot(index, target.strides) != builder.stores_at

    # ---- kernels

    def start(self, node: Node) -> KernelBuilder:
        self.builders[node] = KernelBuilder(node, self.writes.position[node])
        return self.builders[node]

    def store(self, builder: KernelBuilder, value: Value, index: Index, term: int, combine: str | None = None) -> None:
        at, buffer = dot(index, value.strides), builder.buffer(self.writes.owner(value))
        builder.last = builder.add(
            kernel.Store(value.dtype, at, buffer, combine, operands=(term, *builder.positions_in(at)))
        )

    def store_at(self, use: Demand, node: Node) -> None:
        builder, value, demands = use.builder, node.result, self.demands[node.result]
        main = builder.last
        self.store(builder, value, use.at, demands[use])
        builder.further[value], builder.last = builder.last, main
        for demand in [demand for demand in demands if demand.builder is builder]:
            builder.terms[demands.pop(demand)] = self.term(builder, node, demand.at)

    def start_loops(self, node: Node) -> None:
        builder = self.start(node)
        walked = node.operands[0] if isinstance(node, nodes.Check) else node.result
        is_scan = isinstance(node, nodes.Scan)
        order = range(walked.rank) if is_scan else walked.order
        builder.axes, permuted = builder.nest(tuple(walked.shape[dimension] for dimension in order), keep_all=is_scan)
        index = tuple(permuted[list(order).index(dimension)] for dimension in range(walked.rank))
        builder.ordered = frozenset(builder.axes[-1:] if is_scan else ())
        if isinstance(node, nodes.Check):
            operands = tuple(self.demand(builder, operand, index) for operand in node.operands)
            builder.last = builder.add(kernel.Require(torch.bool, operands=operands))
        else:
            self.store(builder, walked, index, builder.add(self.term(builder, node, index)))

    def start_scatter(self, node: nodes.Scatter) -> None:
        builder = self.start(node)
        base, updates, *positions = node.operands
        self.keep([base], builder.position)
        independent = independent_dimensions(node)
        order = list(range(updates.rank))
        if len(independent) == updates.rank:
            order = list(independent)
        builder.axes, permuted = builder.nest(tuple(updates.shape[dimension] for dimension in order))
        index = tuple(permuted[order.index(dimension)] for dimension in range(updates.rank))
        builder.ordered = frozenset(axis for axis in builder.axes if index.index(axis.expr) not in independent)
        target = self.follow(builder, node, tuple(positions), index)
        self.store(builder, node.result, target, self.demand(builder, updates, index), node.combine)

    def start_epilogue(self, epilogue: Epilogue) -> None:
        result = epilogue.members[-1]
        builder = self.start(result.node)
        builder.is_epilogue = True
        builder.axes, _ = builder.nest(epilogue.tile_shape, keep_all=True)
        node, index = result.node, epilogue.index
        if isinstance(node, nodes.Scatter):
            self.keep(node.operands[:1], builder.position)
            self.store(builder, result, index, self.demand(builder, node.operands[1], index), node.combine)
        elif result in self.roundings:
            self.stage(builder, result, index, builder.add(self.term(builder, node, index)), builder.axes[-1].expr)
        else:
            self.store(builder, result, index, builder.add(self.term(builder, node, index)))
        self.read_in_place(epilogue.anchor, builder.position)

    def start_rounding(self, node: Node) -> None:
        builder, (rounding, element) = self.start(node), self.roundings[node.result]
        builder.axes, (row, column) = builder.nest(rounding.operands[0].shape, keep_all=True)
        index = compose(element, (row, column))
        self.stage(builder, node.result, index, builder.add(self.term(builder, node, index)), column)

    def stage(self, builder: KernelBuilder, value: Value, index: Index, term: int, column: Size) -> None:
        """Ends a kernel by rounding a value. Its floats are stored only if something else reads them."""
        builder.rounding = self.roundings[value][0]
        builder.last = builder.staged = builder.add(
            kernel.Store(torch.float32, column, kernel.STAGING, operands=(term,))
        )
        if self.demands[value] or value in self.stored or value.pinned is not None:
            self.store(builder, value, index, term)

    def read_in_place(self, node: Node, position: int) -> None:
        """Has the operands of a tuned kernel stored, or better, what they are views of."""
        for operand in node.operands:
            is_view = isinstance(operand.node, nodes.View) and position < self.writes.deadline(operand.node)
            is_view = is_view and operand not in self.dense
            if is_view and self.in_place.get(operand) is not operand and can_read_through(operand):
                self.in_place[operand] = operand.node.operands[0]
            else:
                self.in_place[operand] = operand
            self.keep([self.in_place[operand]], position)

    # ---- the result

    def step_at(self, node: Node) -> ScheduleItem | None:
        operands = tuned.Operands(self.in_place, self.writes)
        if isinstance(node, nodes.HostCall | nodes.ReadSize | nodes.LoopEnd | nodes.Return):
            return node
        if isinstance(node, nodes.Attention):
            return tuned.attention(node, operands, self.used)
        if launch := tuned.LAUNCHES.get(type(node)):
            return launch(node, operands)
        if node not in self.builders:
            return None
        builder = self.builders[node]
        work: Size = builder.work()
        written = tuple(self.writes.owner(result) for result in (*node.results, *builder.further))
        if builder.rounding:
            written = (builder.rounding.result, *(() if builder.last == builder.staged else written))
        if builder.is_epilogue:
            anchor = self.epilogues[node.result].anchor
            with_epilogue, products = tuned.product_kernel(anchor, operands)
            loops, buffers = builder.finish(operands.buffers)
            return Launch(with_epilogue(number_axes(loops)), tuple(buffers), written, work + products, anchor.origin)
        loops, buffers = builder.finish()
        check = node if isinstance(node, nodes.Check) else None
        return Launch(reshape_nests(loops), tuple(buffers), written, work, node.origin, check)


def _partial_results(graph: Graph) -> set[Value]:
    """Inlining these would undo `split_reductions`."""
    reduced = (node.operands[0] for node in graph.nodes if isinstance(node, nodes.Reduce))
    return {value for value in reduced if isinstance(value.node, nodes.Reduce)}


def _visits_each_once(nest: Sequence[Axis], address: Size, value: Value) -> bool:
    """Whether the outer loops of a nest go through all of a value, in a kernel that runs whenever that has elements."""
    count = len(axes_of(address))
    layout, shape = as_strides(address, nest[:count]), tuple(axis.extent for axis in nest[:count])
    if layout is None or layout[1] != 0 or product(shape) != value.elements:
        return False
    return dense_order(shape, layout[0]) is not None and all(at_most(1, axis.extent) for axis in nest[count:])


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
    return node.primitive in ("copy", "bitcast", "neg")


def _is_nearly_free(node: Node) -> bool:
    """Whether it is a single number, or shifts one operand by a broadcast, as subtracting a mean does."""
    if not isinstance(node, nodes.Elementwise):
        return False
    is_shift = node.primitive == "sub" and nodes.source_of(node.operands[1]).elements != node.result.elements
    return is_shift or node.result.elements == 1
