"""Rewrites that remove nodes and change no bit of a result."""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import LONGEST_INDEX, compose, coordinates
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.printer import attributes
from lampwork.ir.sizes import complexity
from lampwork.schedule.rewriter import Rewriter, rewrites

_EFFECTS = (nodes.Check, nodes.ReadSize, nodes.HostCall, nodes.LoopEnd, nodes.Return)
_DISTINCT = (nodes.Input, nodes.Empty, nodes.Scatter, nodes.ReadSize, nodes.HostCall, nodes.LoopEnd, nodes.Return)


def remove_dead_nodes(graph: Graph) -> None:
    owners = nodes.memory_owners(graph)
    needed: set[Value] = set()
    kept = []
    for node in reversed(graph.nodes):
        writes_input = any(isinstance(owners[new].node, nodes.Input) for _, new in node.overwrites)
        if isinstance(node, _EFFECTS) or writes_input or not needed.isdisjoint(node.results):
            needed.update(node.operands)
            kept.append(node)
    graph.nodes = kept[::-1]


@rewrites(Node, moves_reads=True)
def simplify(node: Node, rewriter: Rewriter) -> None:
    """Drops copies that nobody could tell from their source, joins views, and computes equal nodes once.

    b = copy(a); c = view(b); d = view(c); e = exp(d); f = exp(d)   ->   d = view(a); e = f = exp(d)
    """
    if isinstance(node, nodes.View):
        _join_views(node, rewriter.stale)
    if isinstance(node, _DISTINCT) or any(one.pinned is not None or one in rewriter.written for one in node.results):
        return
    if _is_identity(node) and node.operands[0] not in rewriter.written:
        rewriter.replace(node.operands[0])
    elif (twin := rewriter.seen.setdefault(_signature(node), node)) is not node:
        rewriter.replace(*twin.results)


@rewrites(nodes.View, moves_reads=True)
def join_views(node: nodes.View, rewriter: Rewriter) -> None:
    """A tuned kernel reads through one view, but a view of a view must be stored for it."""
    _join_views(node, rewriter.stale)


def _join_views(node: nodes.View, stale: set[Value]) -> None:
    inner = node.operands[0].node
    if isinstance(inner, nodes.View) and inner.operands[0] not in stale:
        index = compose(inner.index, node.index)
        if complexity(*index) <= LONGEST_INDEX:
            node.index, node.operands = index, inner.operands


def _is_identity(node: Node) -> bool:
    if isinstance(node, nodes.View):
        return node.result.shape == node.operands[0].shape and node.index == coordinates(node.result.shape)
    return isinstance(node, nodes.Elementwise) and node.primitive == "copy"


def _signature(node: Node) -> tuple[object, ...]:
    # As text, since 0.0 == -0.0 and NaN != NaN.
    details = repr(node.number) if isinstance(node, nodes.Constant) else tuple(value for _, value in attributes(node))
    return type(node), node.operands, details, tuple((result.dtype, result.shape) for result in node.results)
