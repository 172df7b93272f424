"""Cuts a traced autograd graph into parts, each of which becomes one node of the real graph.

A user can hook a result, ask for its gradient, or run backward from it alone. So every result that feeds another must
be an edge between nodes, and history that two results share must be a node of its own, which frees only what it saved.
Both follow from one rule: a part starts at each result, and at each node that gets gradients from more than one part.
So gradients enter a part at one node, and it needs only one backward program, whichever results are used.

    loss ─▶ head ─▶ hidden ─▶ trunk ─▶ weights         a ─▶ sin ─┐
    └─── part ───┘  └────── part ─────┘                b ─▶ cos ─┴▶ trunk      three parts
"""

from __future__ import annotations

import contextlib
import functools
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

Edge: TypeAlias = tuple[Node, int]
"""A node, and which of its forward results."""

_high_numbers = itertools.count(1 << 62)


def edge_of(tensor: Tensor) -> Edge:
    assert tensor.grad_fn is not None
    return tensor.grad_fn, tensor.output_nr


def placeholder_for(edge: Edge, device: torch.device) -> Tensor:
    """It has the shape and dtype of the edge's gradient, and one element of memory."""
    metadata = edge[0]._input_metadata[edge[1]]
    return torch.empty((), dtype=metadata.dtype, device=device).expand(metadata.shape)


@dataclass(eq=False)
class Subgraph:
    nodes: list[Node] = field(default_factory=list)
    entries: dict[Edge, None] = field(default_factory=dict)
    """The edges by which gradients come in."""
    exits: dict[Edge, None] = field(default_factory=dict)
    """The edges by which they leave."""


def partition(results: Sequence[Edge], ends: Collection[Edge]) -> list[Subgraph]:
    """`ends` are the edges at which the graph stops, as at an argument. Gradients flow from earlier parts to later."""

    def inner(node: Node) -> Iterable[Edge]:
        return (edge for edge in node.next_functions if edge[0] is not None and edge not in ends)  # type: ignore[misc]

    users: dict[Node, list[Node]] = {node: [] for node, _ in results}
    visible, waiting = set(users), list(users)
    for node in waiting:
        for earlier, _ in inner(node):
            if earlier not in users:
                waiting.append(earlier)
            users.setdefault(earlier, []).append(node)

    nearest: dict[Node, Node] = {}
    parts: defaultdict[Node, Subgraph] = defaultdict(Subgraph)
    for node in graphlib.TopologicalSorter(users).static_order():
        leading = {nearest[user] for user in users[node]}
        nearest[node] = node if node in visible or len(leading) > 1 else leading.pop()
        parts[nearest[node]].nodes.append(node)

    for edge in results:
        parts[nearest[edge[0]]].entries[edge] = None
    earlier_parts: dict[Subgraph, list[Subgraph]] = {part: [] for part in parts.values()}
    for part in parts.values():
        edges: list[Any] = [edge for node in part.nodes for edge in node.next_functions if edge[0] is not None]
        for edge in edges:
            if edge in ends:
                part.exits[edge] = None
            elif (other := parts[nearest[edge[0]]]) is not part:
                part.exits[edge] = other.entries[edge] = None
                earlier_parts[other].append(part)
    return list(graphlib.TopologicalSorter(earlier_parts).static_order())


def reachable(results: Sequence[Edge], ends: Collection[Edge]) -> Subgraph:
    """All that lies between the two, as one part."""
    part = Subgraph(list(seen := dict.fromkeys(node for node, _ in results)), dict.fromkeys(results))
    for node in part.nodes:
        edges: Any = node.next_functions
        for edge in edges:
            if edge in ends:
                part.exits[edge] = None
            elif edge[0] is not None and edge[0] not in seen:
                seen[edge[0]] = None
                part.nodes.append(edge[0])
    return part


def _prioritise(part: Subgraph) -> None:
    """Torch's engine runs the ready node with the highest number. With these, it finishes the part first."""
    nodes: list[Any] = part.nodes
    for node in sorted(nodes, key=lambda node: node.metadata.setdefault("first_number", node._sequence_nr())):
        node._set_sequence_nr(next(_high_numbers))


class _Finished(Exception):
    """The engine has reached a node of another part."""


def run_backward(part: Subgraph, incoming: dict[Edge, Tensor], wanted: Sequence[bool] = ()) -> list[Tensor | None]:
    """The gradient at each exit. If some are `wanted`, it is found only for those, and has a history.

    The engine alone would go on through one exit wherever that leads to another.
    """
    outgoing: dict[Edge, Tensor] = {}
    exits = list(itertools.compress(part.exits, wanted or itertools.repeat(True)))
    _prioritise(part)

    def divert(edges: Sequence[Any], grads: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        for edge, grad in zip(edges, grads, strict=True):
            if edge in part.exits and grad is not None:
                outgoing[edge] = outgoing[edge] + grad if edge in outgoing else grad
        return tuple(None if edge in part.exits else grad for edge, grad in zip(edges, grads, strict=True))

    def stop(_: Any) -> None:
        raise _Finished

    with contextlib.ExitStack() as stack, contextlib.suppress(_Finished):
        for node in part.nodes:
            if not part.exits.keys().isdisjoint(edges := node.next_functions):
                stack.enter_context(node.register_hook(functools.partial(divert, edges)))
        for node in {node for node, _ in part.exits}.difference(part.nodes):
            stack.enter_context(node.register_prehook(stop))
        starts, ends = ([GradientEdge(*edge) for edge in edges] for edges in (incoming, exits))
        if ends:
            torch.autograd.grad(starts, ends, list(incoming.values()), True, bool(wanted), allow_unused=True)
    kept = {edge: outgoing.get(edge) for edge in exits}
    return list(map(kept.get, part.exits))
