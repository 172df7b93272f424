"""The host's side of a program, as plain data: what to put in its slots, to allocate, to call, and to return.

Arguments of calls, and outputs, are trees of tuples, lists and dicts. A leaf is one of the first five classes below, or
else stands for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from lampwork.backends.native.workload import Workload, describe_workload
from lampwork.ir import nodes
from lampwork.ir.nodes import Node, SymbolSource, Value
from lampwork.ir.sizes import Expr, Shape, Size, Symbol, as_atom, estimate, symbols_of
from lampwork.passes import kernel, planning
from lampwork.passes.planning import Plan


@dataclass(frozen=True)
class Slot:
    """The size that the program has left in a slot."""

    number: int


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class Held:
    """The tensor whose address is in a slot."""

    slot: int


Sizes: TypeAlias = tuple[int | Slot, ...]


@dataclass(frozen=True)
class View:
    base: Argument | Held
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes
    offset: int | Slot
    conjugate: bool
    negative: bool


@dataclass(frozen=True)
class Item:
    """The Python number in a tensor."""

    base: Argument | Held


@dataclass(frozen=True)
class Allocate:
    slot: int
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes


@dataclass(frozen=True)
class Release:
    slot: int


@dataclass(frozen=True)
class Result:
    """One leaf of what a call returns. Its sizes are formulas, since the host may only just have learned a symbol."""

    place: int
    slot: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    symbols: tuple[tuple[Symbol, int], ...]
    """With the slot of each."""
    learned: tuple[tuple[int, int], ...]
    """Each dimension that gives a symbol its value, with that one's slot."""
    is_relied_on: bool
    """Whether its layout matters. Others pass from torch to torch as they are."""


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[Result, ...]


Action: TypeAlias = Allocate | Release | Call


@dataclass(frozen=True)
class Failure:
    error: type[Exception]
    message: str
    details: int


@dataclass(frozen=True)
class Constant:
    """Memory that a frozen program fills once."""

    bytes: int
    source: int | None = None
    """For a packed copy of an argument, its position. Two with one `recipe` and one argument are equal."""
    recipe: str = ""


@dataclass(frozen=True)
class Script:
    slot_count: int
    inputs: tuple[int, ...]
    """The arguments whose addresses fill the first slots. Then come the constants', and the symbols' values."""
    symbols: tuple[SymbolSource, ...]
    prologue: tuple[Action, ...]
    requests: tuple[tuple[Action, ...], ...]
    outputs: tuple[Any, ...]
    failures: tuple[Failure, ...]
    cells: tuple[int, ...]
    """The slots of the arena."""
    has_sizes_from_data: bool
    workload: Workload = field(default_factory=Workload)
    constants: tuple[Constant, ...] = ()
    frozen: tuple[int, ...] | None = None
    """The arguments that the preparation reads, if there is one."""

    @property
    def actions(self) -> list[Action]:
        return [*self.prologue, *(action for request in self.requests for action in request)]


def write_script(plan: Plan) -> Script:
    writer, last = _Writer(plan), plan.graph.nodes[-1]
    assert isinstance(last, nodes.Return)
    return Script(
        plan.slot_count,
        tuple(node.position for node in plan.inputs),
        tuple(plan.graph.symbols.values()),
        tuple(map(writer.action, plan.prologue)),
        tuple(tuple(map(writer.action, stage.actions)) for stage in plan.stages),
        writer.tree(last.outputs, last),
        tuple(Failure(check.error, check.message, len(check.operands) - 1) for check in plan.checks),
        tuple(plan.slots[cell] for stage in plan.call_stages for cell in stage.cells),
        any(isinstance(node, nodes.ReadSize) or getattr(node, "learns", ()) for node in plan.graph.nodes),
        describe_workload(plan),
        *_frozen_parts(plan),
    )


def _frozen_parts(plan: Plan) -> tuple[tuple[Constant, ...], tuple[int, ...] | None]:
    if plan.preparation is None:
        return (), None
    launches = plan.preparation.launches
    packs = {one.written[0]: one for one in launches if isinstance(one.kernel, kernel.Pack)}

    def describe(value: Value) -> Constant:
        if value in packs and isinstance(source := packs[value].buffers[0].node, nodes.Input):
            return Constant(estimate(value.bytes), source.position, repr(packs[value].kernel))
        return Constant(estimate(value.bytes))

    read = {buffer.node for launch in launches for buffer in launch.buffers}
    return tuple(map(describe, plan.constants)), tuple(node.position for node in plan.inputs if node in read)


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.relied_on = {buffer for launch in plan.launches for buffer in launch.buffers}
        for node in plan.graph.nodes:
            parts = [getattr(node, name, ()) for name in ("outputs", "arguments", "keywords")]
            windows = (leaf for leaf in nodes.leaves(parts) if isinstance(leaf, nodes.Window) and not leaf.is_whole)
            self.relied_on.update(plan.writes.owner(node.operands[window.operand]) for window in windows)

    def size(self, size: Size) -> int | Slot:
        return size if isinstance(size, int) else Slot(self.plan.slots[size])

    def layout(self, shape: Shape, strides: Shape) -> tuple[Sizes, Sizes]:
        return tuple(map(self.size, shape)), tuple(map(self.size, strides))

    def tensor(self, value: Value) -> Argument | Held:
        node = self.plan.writes.owner(value).node
        return Argument(node.position) if isinstance(node, nodes.Input) else Held(self.plan.slot_of(value))

    def tree(self, tree: Any, node: Node) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, nodes.Item):
                return Item(self.tensor(node.operands[leaf.operand]))
            if not isinstance(leaf, nodes.Window):
                return self.size(leaf) if isinstance(leaf, Expr) else leaf
            base = self.tensor(node.operands[leaf.operand])
            if leaf.is_whole:
                return base
            layout = self.layout(leaf.shape, leaf.strides)
            return View(base, leaf.dtype, *layout, self.size(leaf.offset), leaf.conjugate, leaf.negative)

        return nodes.map_leaves(convert, tree)

    def action(self, action: planning.Action) -> Action:
        if isinstance(action, nodes.HostCall):
            received = zip(action.kept, action.results[len(action.written) :], strict=True)
            results = tuple(self.result(place, value, action) for place, value in received)
            arguments, keywords = self.tree((action.arguments, action.keywords), action)
            return Call(action.function, arguments, keywords, results)
        value, slot = action.value, self.plan.slot_of(action.value)
        if isinstance(action, planning.Release):
            return Release(slot)
        return Allocate(slot, value.dtype, *self.layout(value.shape, value.strides))

    def result(self, place: int, value: Value, call: nodes.HostCall) -> Result:
        slots = self.plan.slots
        symbols = tuple((symbol, slots[symbol.expr]) for symbol in sorted(symbols_of(*value.shape, *value.strides)))
        learned = tuple((n, slots[size]) for n, size in enumerate(value.shape) if as_atom(size) in call.learns)
        layout = value.dtype, value.shape, value.strides
        return Result(place, self.plan.slot_of(value), *layout, symbols, learned, value in self.relied_on)
