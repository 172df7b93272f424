"""Lays a schedule out for a target: stages of launches, and a slot for each buffer and size.

Values that torch can see live in tensors, which the host allocates when it is asked. All others live in the arena.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from lampwork.ir import nodes
from lampwork.ir.kernel import Kernel, Launch, ScheduleItem
from lampwork.ir.nodes import Graph, Value
from lampwork.ir.sizes import Expr, Size, Symbol, estimate, symbols_of
from lampwork.runtime.library import FIRST_ARGUMENT_SLOT
from lampwork.schedule.arena import Arena, Cell
from lampwork.schedule.scheduling import Schedule
from lampwork.schedule.writes import Writes
from lampwork.support.trees import leaves

_BYTES_WORTH_A_STAGE = 4 << 20


@dataclass(frozen=True)
class AllocateValue:
    value: Value


@dataclass(frozen=True)
class ReleaseValue:
    value: Value


HostAction: TypeAlias = AllocateValue | ReleaseValue | nodes.HostCall


@dataclass
class Stage:
    """What a program does between two calls of the host. The parts happen in this order."""

    reads: list[nodes.ReadSize] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    actions: list[HostAction] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    loop: nodes.Loop | None = None
    """A stage with a loop has nothing else. It repeats the deeper stages that follow it."""
    depth: int = field(default=0, compare=False)

    @property
    def work(self) -> Size:
        return sum(launch.work for launch in self.launches)


@dataclass
class Plan:
    graph: Graph
    writes: Writes
    prologue: list[HostAction]
    """What the host does before it enters the program, which spares a call back."""
    stages: list[Stage]
    slots: dict[Value | Size | Cell, int]
    """The slot of each buffer's first version, each size that the host or a stage reads, and each cell."""
    slot_count: int
    constants: list[Value]
    """What the preparation leaves for calls to read. The caller has their memory, and passes it after the inputs."""
    preparation: Stage | None
    """With frozen weights, the first stage. It runs once, and calls start after it."""

    @property
    def call_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage is not self.preparation]

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self.stages for launch in stage.launches]

    @functools.cached_property
    def kernel_names(self) -> dict[Launch, str]:
        """The name of each launch's kernel. Equal kernels have one name, and are written once."""
        names: dict[Kernel, str] = {}
        return {
            launch: names.setdefault(launch.kernel, f"{type(launch.kernel).__name__.lower()}_{len(names)}")
            for launch in self.launches
        }

    @property
    def checks(self) -> list[nodes.Check]:
        return [launch.check for launch in self.launches if launch.check]

    @property
    def inputs(self) -> list[nodes.Input]:
        return [node for node in self.graph.nodes if isinstance(node, nodes.Input)]

    @property
    def arena_bytes(self) -> int:
        """The size of the arena, at the sizes that were traced."""
        return sum(cell.estimate for stage in self.call_stages for cell in stage.cells)

    def body_of(self, number: int) -> list[Stage]:
        """The stages that the one with this number repeats."""
        depth = self.stages[number].depth
        return list(itertools.takewhile(lambda stage: stage.depth > depth, self.stages[number + 1 :]))

    def slot_of(self, value: Value) -> int:
        return self.slots[self.writes.owner(value)]

    def places(self, buffers: Iterable[Value]) -> set[int | None]:
        """Keys that are equal for buffers that may share memory."""
        return {self.slots[one] if (one := self.writes.memory(buffer)) else None for buffer in buffers}


def make_plan(schedule: Schedule, resting_cells: int = 0) -> Plan:
    planner = _Planner(schedule, Arena(resting_cells))
    if schedule.preparation:
        planner.add_all(schedule.preparation)
        planner.end_preparation()
    planner.add_all(schedule.steps)
    return planner.finish()


@dataclass
class _Scope:
    """The whole program, or the body of a loop."""

    epoch: Stage
    """Its latest stage to begin with new symbols. That takes the memory of new cells, and works out new sizes."""
    known: frozenset[Symbol]
    measured: set[Size] = field(default_factory=set)
    releases: list[ReleaseValue] = field(default_factory=list)
    cells: set[Cell] = field(default_factory=set)


class _Planner:
    def __init__(self, schedule: Schedule, arena: Arena) -> None:
        graph, constants = schedule.graph, schedule.constants
        self.schedule, self.graph, self.writes, self.constants = schedule, graph, schedule.writes, constants
        self.preparation: Stage | None = None
        self.stages = [Stage()]
        self.scopes = [_Scope(self.stages[0], frozenset(graph.symbols), {one.expr for one in graph.symbols})]
        self.arena = arena
        self.cells: dict[Value, Cell] = {}
        # The arguments come in one run, which the caller fills at a stroke.
        self.slots: dict[Value | Size | Cell, int] = {}
        for node in graph.nodes:
            if isinstance(node, nodes.Input):
                self.new_slot(node.result)
        for constant in constants:
            self.new_slot(constant)
        for symbol in graph.symbols:
            self.new_slot(symbol.expr)

    def new_slot(self, key: Value | Size | Cell) -> None:
        self.slots.setdefault(key, FIRST_ARGUMENT_SLOT + len(self.slots))

    def add_all(self, steps: list[ScheduleItem]) -> None:
        dying = self.schedule.last_uses(steps)
        for step in steps:
            self.add(step)
            if not isinstance(step, nodes.Return):
                self.free(dying[step])

    def end_preparation(self) -> None:
        self.preparation, self.arena = self.scopes[0].epoch, Arena()
        self.begin_epoch(set())

    def add(self, step: ScheduleItem) -> None:
        if isinstance(step, Launch):
            if self.stages[-1].launches and self.would_hold_too_much(step):
                self.begin_stage()
            self.provide(step.buffers)
            self.stages[-1].launches.append(step)
            return
        if isinstance(step, nodes.ReadSize):
            self.provide(self.schedule.buffers_of(step))
            self.begin_epoch({step.symbol}).reads.append(step)
            return

        if isinstance(step, nodes.Loop):
            self.begin_loop(step)
            return
        if isinstance(step, nodes.LoopEnd):
            self.end_loop()
            return
        if self.stages[-1].launches and isinstance(step, nodes.HostCall):
            self.begin_stage()
        self.provide(tuple(map(self.writes.owner, step.operands)))
        self.measure(*_sizes_in(step.outputs if isinstance(step, nodes.Return) else (step.arguments, step.keywords)))
        if isinstance(step, nodes.HostCall):
            self.ask(step)
            for result in step.results[len(step.written) :]:
                self.new_slot(result)
            if step.learns:
                self.begin_epoch(set(step.learns))

    def would_hold_too_much(self, launch: Launch) -> bool:
        """Whether it needs a new tensor while much waits to be released, which only the host can do."""
        if not any(buffer.pinned is not None and buffer not in self.slots for buffer in launch.buffers):
            return False
        return sum(estimate(one.value.bytes) for one in self.scopes[-1].releases) >= _BYTES_WORTH_A_STAGE

    def begin_stage(self, loop: nodes.Loop | None = None) -> Stage:
        self.stages.append(Stage(loop=loop, depth=len(self.scopes) - 1))
        return self.stages[-1]

    def begin_epoch(self, learned: set[Symbol]) -> Stage:
        scope = self.scopes[-1]
        scope.known |= learned
        for symbol in sorted(learned):
            self.new_slot(symbol.expr)
            scope.measured.add(symbol.expr)
        scope.epoch = self.begin_stage()
        return scope.epoch

    def begin_loop(self, loop: nodes.Loop) -> None:
        self.provide(self.schedule.buffers_of(loop))
        self.scopes.append(_Scope(self.begin_stage(loop), self.scopes[-1].known))
        self.begin_epoch({loop.counter})

    def end_loop(self) -> None:
        """Each step gives back the memory that it took, so those cells cannot be used again."""
        ended = self.scopes.pop()
        self.arena.idle = [cell for cell in self.arena.idle if cell not in ended.cells]
        self.begin_stage()

    def outermost_scope(self, size: Size) -> _Scope:
        """A size that no step of a loop changes is worked out before the loop."""
        return next(scope for scope in self.scopes if symbols_of(size) <= scope.known)

    def ask(self, action: HostAction) -> None:
        stage, scope = self.stages[-1], self.scopes[-1]
        if not stage.launches:
            stage.actions += scope.releases
            scope.releases = []
        stage.actions.append(action)

    def measure(self, *sizes: Size) -> None:
        for size in sizes:
            if isinstance(size, Expr) and size not in (scope := self.outermost_scope(size)).measured:
                self.new_slot(size)
                scope.measured.add(size)
                scope.epoch.sizes.append(size)

    def provide(self, buffers: tuple[Value, ...]) -> None:
        for buffer in buffers:
            if buffer in self.slots or buffer in self.cells:
                continue
            if buffer.pinned is not None:
                self.new_slot(buffer)
                self.measure(*buffer.shape, *buffer.pinned)
                self.ask(AllocateValue(buffer))
                continue
            size = buffer.bytes
            if (cell := self.arena.reuse(size)) is None:
                scope = self.outermost_scope(size)
                scope.epoch.cells.append(cell := Cell(scope.known))
                scope.cells.add(cell)
            self.arena.fill(cell, size)
            self.cells[buffer] = cell

    def free(self, buffers: list[Value]) -> None:
        for buffer in buffers:
            if buffer in self.cells:
                self.arena.free(self.cells[buffer])
            elif (
                buffer.node.is_consumed if isinstance(buffer.node, nodes.Input) else buffer not in self.graph.constants
            ):
                self.scopes[-1].releases.append(ReleaseValue(buffer))

    def finish(self) -> Plan:
        first, prologue = self.stages[self.preparation is not None], []
        if not first.sizes:
            prologue, first.actions = first.actions, []
        for stage in self.stages:
            if stage.launches:
                self.new_slot(stage.work)
                stage.sizes.append(stage.work)
        for cell in (cell for stage in self.stages for cell in stage.cells):
            self.new_slot(cell)
        slot_count = FIRST_ARGUMENT_SLOT + len(self.slots)
        self.slots.update((buffer, self.slots[cell]) for buffer, cell in self.cells.items())
        stages = [stage for stage in self.stages if stage != Stage()]
        planned = prologue, stages, self.slots, slot_count, self.constants, self.preparation
        return Plan(self.graph, self.writes, *planned)


def _sizes_in(tree: object) -> list[Size]:
    sizes: list[Size] = []
    for leaf in leaves(tree):
        if isinstance(leaf, nodes.Window):
            sizes += (*leaf.shape, *leaf.strides, leaf.offset)
        elif isinstance(leaf, Expr):
            sizes.append(leaf)
    return sizes
