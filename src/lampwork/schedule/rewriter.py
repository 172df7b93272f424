"""The one way in which passes change a graph: a rule sees each node, and may edit, precede or replace it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import Index
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.sizes import Shape

Pass: TypeAlias = Callable[[Graph], None]
_Kind = TypeVar("_Kind", bound=Node)


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.written = {old for node in graph.nodes for old, _ in node.overwrites}
        """The values that some node overwrites."""
        self.stale: set[Value] = set()
        """The values that have been overwritten by now, which no new node may read."""
        self.seen: dict[Hashable, Any] = {}
        """A table for a rule that remembers something from node to node. What a loop adds is forgotten at its end."""
        self._nodes: list[Node] = []
        self._replaced: dict[Value, Value] = {}

    @functools.cached_property
    def users(self) -> dict[Value, list[Node]]:
        return nodes.users_of(self.graph)

    def add(self, node: Node, operands: Sequence[Value], dtype: torch.dtype, shape: Shape) -> Value:
        """Puts a new node before the current one."""
        result = Value(dtype, shape)
        node.operands, node.results, node.origin, result.node = tuple(operands), (result,), self._current.origin, node
        self._nodes.append(node)
        if operands and self.graph.constants.issuperset(operands):
            self.graph.constants.add(result)
        return result

    def view(self, source: Value, shape: Shape, index: Index) -> Value:
        return self.add(nodes.View(index), [source], source.dtype, shape)

    def copy(self, source: Value) -> Value:
        return self.add(nodes.Elementwise("copy"), [source], source.dtype, source.shape)

    def replace(self, *results: Value) -> None:
        """Removes the current node. Its users get these values instead."""
        self._replaced.update(zip(self._current.results, results, strict=True))
        self._keeps_current = False

    def apply(self, kind: type[_Kind], rule: Callable[[_Kind, Rewriter], None]) -> None:
        seen_outside = []
        for node in self.graph.nodes:
            self._current, self._keeps_current = node, True
            if isinstance(node, nodes.Loop):
                seen_outside.append(dict(self.seen))
            elif isinstance(node, nodes.EndLoop):
                self.seen = seen_outside.pop()
            if self._replaced:
                node.operands = tuple(self._replaced.get(operand, operand) for operand in node.operands)
            self.stale.update(old for old, _ in node.overwrites)
            if isinstance(node, kind):
                rule(node, self)
            if self._keeps_current:
                self._nodes.append(node)
        self.graph.nodes = self._nodes


def rewrites(kind: type[_Kind], *, moves_reads: bool = False) -> Callable[[Callable[[_Kind, Rewriter], None]], Pass]:
    """Makes a pass of a rule for one kind of node.

    A rule that `moves_reads` is skipped where inputs overlap, since a write to one input may then change another.
    """

    def decorate(rule: Callable[[_Kind, Rewriter], None]) -> Pass:
        def run(graph: Graph) -> None:
            if not (moves_reads and graph.inputs_overlap):
                Rewriter(graph).apply(kind, rule)

        run.__name__ = rule.__name__
        return run

    return decorate
