"""Gradients, by way of AOTAutograd."""

from __future__ import annotations

from torch import Tensor, fx

from lampwork.compat.aten_expansion import example_of
from lampwork.ir.nodes import leaves


def needs_gradients(graph: fx.GraphModule) -> bool:
    """Whether anything that the graph computes is part of an autograd graph."""
    computed = (leaf for node in graph.graph.nodes if node.op.startswith("call_") for leaf in leaves(example_of(node)))
    return any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in computed)
