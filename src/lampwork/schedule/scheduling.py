"""A schedule: a graph's kernels and calls into torch, in order. It says nothing yet of addresses or threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.ir import nodes
from lampwork.ir.kernel import Launch, ScheduleItem
from lampwork.ir.nodes import Graph, Value
from lampwork.schedule.chains import chain_products
from lampwork.schedule.costs import Costs
from lampwork.schedule.fusion import fuse
from lampwork.schedule.writes import Writes


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    writes: Writes
    preparation: list[ScheduleItem]
    """With frozen weights, the launches that depend on nothing else. They run once."""
    steps: list[ScheduleItem]
    """What each call runs."""

    @classmethod
    def of(cls, graph: Graph, costs: Costs) -> Schedule:
        schedule = cls(graph, Writes(graph), [], [])
        for step in fuse(graph, costs):
            runs_once = isinstance(step, Launch) and graph.is_constant(step.check or step.written[0].node)
            (schedule.preparation if runs_once else schedule.steps).append(step)
        if costs.cache_bytes is not None and not graph.inputs_overlap:
            schedule.steps[:] = chain_products(schedule.steps, schedule.buffers_of, costs.cache_bytes)
        return schedule

    @property
    def constants(self) -> list[Value]:
        """What the preparation leaves for calls to read."""
        read = dict.fromkeys(buffer for step in self.steps if isinstance(step, Launch) for buffer in step.buffers)
        return [one for one in read if one in self.graph.constants and not isinstance(one.node, nodes.Input)]

    def buffers_of(self, step: ScheduleItem) -> tuple[Value, ...]:
        return step.buffers if isinstance(step, Launch) else tuple(map(self.writes.owner, step.operands + step.results))

    def last_uses(self, steps: Sequence[ScheduleItem]) -> defaultdict[ScheduleItem, list[Value]]:
        """For each of these steps, the buffers that no later one uses. A loop uses to its end what it did not make."""
        depths: dict[Value, int] = {}
        last: dict[Value, ScheduleItem] = {}
        from_outside: list[list[Value]] = []
        for step in steps:
            buffers = [*self.buffers_of(step), *(from_outside.pop() if isinstance(step, nodes.EndLoop) else ())]
            for buffer in buffers:
                last[buffer] = step
                if depths.setdefault(buffer, len(from_outside)) < len(from_outside):
                    from_outside[-1].append(buffer)
            if isinstance(step, nodes.Loop):
                from_outside.append([])
        dying = defaultdict(list)
        for buffer, step in last.items():
            dying[step].append(buffer)
        return dying
