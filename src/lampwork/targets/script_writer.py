"""Writes the script of a plan: the part of a call that Python does."""

from __future__ import annotations

from typing import Any

from lampwork.ir import kernel, nodes
from lampwork.ir.nodes import Node, Value
from lampwork.ir.sizes import Expr, Shape, Size, as_atom, estimate, symbols_of
from lampwork.runtime.script import (
    Action,
    Allocate,
    AllocateSaved,
    Argument,
    EmptyArgument,
    Failure,
    FrozenBuffer,
    Release,
    Result,
    Script,
    Slot,
    SlotSizes,
    SlotTensor,
    TensorItem,
    TensorView,
    TorchCall,
)
from lampwork.support.trees import leaves, map_leaves
from lampwork.targets import planning
from lampwork.targets.planning import Plan
from lampwork.targets.workload import describe_workload


def write_script(plan: Plan) -> Script:
    last = plan.graph.nodes[-1]
    assert isinstance(last, nodes.Return)
    writer = _Writer(plan, {plan.writes.owner(last.operands[number]) for number in last.saved})
    return Script(
        plan.slot_count,
        tuple(node.position for node in plan.inputs),
        tuple(plan.graph.symbols.values()),
        tuple(map(writer.action, plan.prologue)),
        tuple(tuple(map(writer.action, stage.actions)) for stage in plan.stages),
        writer.tree(last.outputs, last),
        tuple(Failure(check.error, check.message, len(check.operands) - 1) for check in plan.checks),
        tuple(plan.slots[cell] for stage in plan.call_stages for cell in stage.cells),
        any(isinstance(node, nodes.ReadSize | nodes.Loop) or getattr(node, "learns", ()) for node in plan.graph.nodes),
        describe_workload(plan),
        *_frozen_parts(plan),
    )


def _frozen_parts(plan: Plan) -> tuple[tuple[FrozenBuffer, ...], tuple[int, ...] | None]:
    if plan.preparation is None:
        return (), None
    launches = plan.preparation.launches
    packs = {one.written[0]: one for one in launches if isinstance(one.kernel, kernel.Pack | kernel.Quantize)}

    def describe(value: Value) -> FrozenBuffer:
        if value not in packs or not isinstance(source := packs[value].buffers[0].node, nodes.Input):
            return FrozenBuffer(estimate(value.bytes))
        calibration = value.node.calibration if isinstance(value.node, nodes.Quantize) else None
        return FrozenBuffer(estimate(value.bytes), source.position, repr(packs[value].kernel), calibration)

    read = {buffer.node for launch in launches for buffer in launch.buffers}
    return tuple(map(describe, plan.constants)), tuple(node.position for node in plan.inputs if node in read)


class _Writer:
    def __init__(self, plan: Plan, saved: set[Value]) -> None:
        self.plan, self.saved = plan, saved
        self.relied_on = {buffer for launch in plan.launches for buffer in launch.buffers}
        for node in plan.graph.nodes:
            parts = [getattr(node, name, ()) for name in ("outputs", "arguments", "keywords")]
            windows = (leaf for leaf in leaves(parts) if isinstance(leaf, nodes.Window) and not leaf.is_whole)
            self.relied_on.update(plan.writes.owner(node.operands[window.operand]) for window in windows)

    def size(self, size: Size) -> int | Slot:
        return size if isinstance(size, int) else Slot(self.plan.slots[size])

    def layout(self, shape: Shape, strides: Shape) -> tuple[SlotSizes, SlotSizes]:
        return tuple(map(self.size, shape)), tuple(map(self.size, strides))

    def tensor(self, value: Value) -> Argument | SlotTensor:
        node = self.plan.writes.owner(value).node
        return Argument(node.position) if isinstance(node, nodes.Input) else SlotTensor(self.plan.slot_of(value))

    def tree(self, tree: Any, node: Node) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, nodes.Item):
                return TensorItem(self.tensor(node.operands[leaf.operand]))
            if not isinstance(leaf, nodes.Window):
                return self.size(leaf) if isinstance(leaf, Expr) else leaf
            base = self.tensor(node.operands[leaf.operand])
            if leaf.is_whole:
                return base
            layout = self.layout(leaf.shape, leaf.strides)
            return TensorView(base, leaf.dtype, *layout, self.size(leaf.offset), leaf.conjugate, leaf.negative)

        return map_leaves(convert, tree)

    def action(self, action: planning.HostAction) -> Action:
        if isinstance(action, nodes.HostCall):
            received = zip(action.kept, action.results[len(action.written) :], strict=True)
            results = tuple(self.result(place, value, action) for place, value in received)
            arguments, keywords = self.tree((action.arguments, action.keywords), action)
            return TorchCall(action.function, arguments, keywords, results)
        value, slot = action.value, self.plan.slot_of(action.value)
        if isinstance(action, planning.ReleaseValue):
            return EmptyArgument(value.node.position) if isinstance(value.node, nodes.Input) else Release(slot)
        allocate = AllocateSaved if value in self.saved else Allocate
        return allocate(slot, value.dtype, *self.layout(value.shape, value.strides))

    def result(self, place: int, value: Value, call: nodes.HostCall) -> Result:
        slots = self.plan.slots
        symbols = tuple((symbol, slots[symbol.expr]) for symbol in sorted(symbols_of(*value.shape, *value.strides)))
        learned = tuple((n, slots[size]) for n, size in enumerate(value.shape) if as_atom(size) in call.learns)
        layout = value.dtype, value.shape, value.strides
        return Result(place, self.plan.slot_of(value), *layout, symbols, learned, value in self.relied_on)
