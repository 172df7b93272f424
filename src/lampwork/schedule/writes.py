"""When memory changes, which is what limits how far a read may be put off."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict

from lampwork.ir import nodes
from lampwork.ir.nodes import Graph, Node, Value


class Writes:
    def __init__(self, graph: Graph) -> None:
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.loops = nodes.enclosing_loops(graph)
        self._owners = nodes.memory_owners(graph)
        self._inputs_overlap = graph.inputs_overlap
        self._times: dict[Value | None, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for old, _ in node.overwrites:
                self._times[self.memory(old)].append(position)

    def owner(self, value: Value) -> Value:
        """The first version of a value."""
        return self._owners.get(value, value)

    def memory(self, value: Value) -> Value | None:
        """A key that is equal for values that may share memory."""
        owner = self.owner(value)
        return None if self._inputs_overlap and isinstance(owner.node, nodes.Input) else owner

    def deadline(self, node: Node) -> float:
        """The position of the first later node that writes to memory which this one reads."""
        return min((self.next_write(operand, node) for operand in node.operands), default=math.inf)

    def next_write(self, value: Value, after: Node) -> float:
        times = self._times.get(self.memory(value), [])
        place = bisect.bisect_right(times, self.position[after])
        return times[place] if place < len(times) else math.inf
