"""Gives each constant weight of a matmul the form that the kernel is fastest with.

matmul(x, w)   ->   matmul(x, pack(w, "int8")), or matmul(x, pack(w, "panels")), or matmul(x, transpose(copy(w.T)))
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import as_strides, axes, compose, coordinates
from lampwork.ir.nodes import Form, Graph, Value
from lampwork.ir.sizes import dot, estimate
from lampwork.schedule.rewriter import Pass, Rewriter, rewrites

_FEWEST_TO_TRANSFORM = 64
"""The fewest rows and columns that a weight needs to be packed. A smaller one is cheap to read as it is."""
_DEEPEST_TO_QUANTIZE = 1 << 16
_FEWEST_ROWS_FOR_PANELS, _DEEPEST_PANELS = 256, 512
"""Otherwise packing the other factor costs next to nothing, and a weight is as quick where it lies."""


def weight_packing(quantize: str | None) -> Pass:
    @rewrites(nodes.Matmul)
    def pack_weights(node: nodes.Matmul, rewriter: Rewriter) -> None:
        left, weight = node.operands
        if rewriter.graph.is_constant(node) or not _is_one_weight(weight, rewriter.graph):
            return
        form = _form(left, weight, quantize)
        if form or (weight.shape[:2] == (1, 1) and not _runs_along_depth(weight)):
            if (weight, form) not in rewriter.seen:
                rewriter.seen[weight, form] = _packed(weight, form, rewriter) if form else _by_columns(weight, rewriter)
            node.operands = left, rewriter.seen[weight, form]

    return pack_weights


def _packed(weight: Value, form: Form, rewriter: Rewriter) -> Value:
    if weight.shape != (shape := (1, 1, *weight.shape[2:])):
        assert isinstance(weight.node, nodes.View)
        weight = rewriter.view(weight.node.operands[0], shape, weight.node.index)
    return rewriter.add(nodes.Pack(form), [weight], torch.float32, shape)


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


def _form(left: Value, weight: Value, quantize: str | None) -> Form | None:
    rows, depth = left.shape[2], estimate(weight.shape[2])
    if quantize and depth <= _DEEPEST_TO_QUANTIZE:
        return "int8"
    is_tall = isinstance(rows, int) and rows >= _FEWEST_ROWS_FOR_PANELS
    return "panels" if is_tall and depth <= _DEEPEST_PANELS and weight.dtype == torch.float32 else None


def _runs_along_depth(weight: Value) -> bool:
    """Whether a weight is contiguous along the depth, as that of `nn.Linear` is. It then needs no packing."""
    if not isinstance(view := weight.node, nodes.View):
        return False
    layout = as_strides(dot(view.index, view.operands[0].strides), axes(weight.shape))
    return layout is not None and layout[0][2] == 1
