"""Gives each constant weight of a matmul the form that the kernel is fastest with.

matmul(x, w)   ->   matmul(x, pack(w)), or matmul(x, transpose(copy(w.T)))
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import as_strides, axes, compose, coordinates
from lampwork.ir.nodes import Graph, Value
from lampwork.ir.sizes import dot, estimate
from lampwork.schedule.rewriter import Rewriter, rewrites

_FEWEST_TO_TRANSFORM = 64
"""The fewest rows and columns that a weight needs to be packed. A smaller one is cheap to read as it is."""
_FEWEST_ROWS_FOR_PANELS, _DEEPEST_PANELS = 256, 512
"""Otherwise packing the other factor costs next to nothing, and a weight is as quick where it lies."""


@rewrites(nodes.Matmul)
def pack_weights(node: nodes.Matmul, rewriter: Rewriter) -> None:
    left, weight = node.operands
    if rewriter.graph.is_constant(node) or not _is_one_weight(weight, rewriter.graph):
        return
    in_panels = _suits_panels(left, weight)
    if in_panels or (weight.shape[:2] == (1, 1) and not _runs_along_depth(weight)):
        if (weight, in_panels) not in rewriter.seen:
            rewriter.seen[weight, in_panels] = (_packed if in_panels else _by_columns)(weight, rewriter)
        node.operands = left, rewriter.seen[weight, in_panels]


def _packed(weight: Value, rewriter: Rewriter) -> Value:
    if weight.shape != (shape := (1, 1, *weight.shape[2:])):
        assert isinstance(weight.node, nodes.View)
        weight = rewriter.view(weight.node.operands[0], shape, weight.node.index)
    return rewriter.add(nodes.Pack(), [weight], torch.float32, shape)


def _by_columns(weight: Value, rewriter: Rewriter) -> Value:
    def transposed(value: Value) -> Value:
        _, _, row, column = coordinates(shape := (1, 1, value.shape[3], value.shape[2]))
        return rewriter.view(value, shape, (0, 0, column, row))

    return transposed(rewriter.copy(transposed(weight)))


def _is_one_weight(factor: Value, graph: Graph) -> bool:
    """Whether it is constant, large enough, and the same over its batch."""
    shape = (1, 1, *factor.shape[2:])
    if not all(isinstance(size, int) and size >= _FEWEST_TO_TRANSFORM for size in shape[2:]):
        return False
    if factor.shape == shape:
        return factor in graph.constants
    view = factor.node
    is_of_constant = isinstance(view, nodes.View) and view.operands[0] in graph.constants
    return is_of_constant and compose(view.index, coordinates(shape)) == view.index  # type: ignore[attr-defined]


def _suits_panels(left: Value, weight: Value) -> bool:
    is_tall = isinstance(rows := left.shape[2], int) and rows >= _FEWEST_ROWS_FOR_PANELS
    return is_tall and estimate(weight.shape[2]) <= _DEEPEST_PANELS and weight.dtype == torch.float32


def _runs_along_depth(weight: Value) -> bool:
    """Whether a weight is contiguous along the depth, as that of `nn.Linear` is. It then needs no packing."""
    if not isinstance(view := weight.node, nodes.View):
        return False
    layout = as_strides(dot(view.index, view.operands[0].strides), axes(weight.shape))
    return layout is not None and layout[0][2] == 1
