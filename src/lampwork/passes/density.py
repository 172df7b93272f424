"""Gives a hand-written kernel a dense copy of an operand that torch has pinned to another layout.

y: strides [1, 4] = exp(x); sort(y)   ->   y: strides [1, 4] = exp(x); z = copy(y); sort(z)
"""

from __future__ import annotations

from lampwork.ir import nodes
from lampwork.ir.indexing import dense_strides
from lampwork.ir.nodes import Graph, Node, Value


def copy_dense_operands(graph: Graph) -> None:
    rewritten: list[Node] = []
    for node in graph.nodes:
        for operand in node.reads_densely:
            if operand.strides != dense_strides(operand.shape):
                copy = Value(operand.dtype, operand.shape)
                copy.node = nodes.Elementwise("copy", operands=(operand,), results=(copy,), origin=node.origin)
                node.operands = tuple(copy if other is operand else other for other in node.operands)
                rewritten.append(copy.node)
        rewritten.append(node)
    graph.nodes = rewritten
