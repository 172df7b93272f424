"""Gives each constant weight of a matmul the form that the kernel is fastest with.

matmul(x, w)   ->   matmul(x, pack(w, "int8")), or matmul(x, pack(w, "panels")), or matmul(x, transpose(copy(w.T)))
"""

from __future__ import annotations

import functools

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import as_strides, axes, compose, coordinates
from lampwork.ir.nodes import Form, Graph, Node, Value
from lampwork.ir.sizes import Shape, dot, estimate

_FEWEST_TO_TRANSFORM = 64
"""Of a weight's rows, and of its columns. A smaller one is little to read, and often decides much."""
_DEEPEST_TO_QUANTIZE = 1 << 16
_FEWEST_ROWS_FOR_PANELS, _DEEPEST_PANELS = 256, 512
"""Otherwise packing the other factor costs next to nothing, and a weight is as quick where it lies."""


def pack_weights(graph: Graph, quantize: str | None) -> None:
    ordered: list[Node] = []

    def add(node: Node, operand: Value, dtype: torch.dtype, shape: Shape) -> Value:
        result = Value(dtype, shape)
        node.operands, node.results, node.origin, result.node = (operand,), (result,), operand.node.origin, node
        ordered.append(node)
        graph.constants.add(result)
        return result

    @functools.cache
    def packed(weight: Value, form: Form) -> Value:
        shape = (1, 1, *weight.shape[2:])
        if weight.shape != shape:
            assert isinstance(weight.node, nodes.View)
            weight = add(nodes.View(weight.node.index), weight.node.operands[0], weight.dtype, shape)
        return add(nodes.Pack(form), weight, torch.float32, shape)

    @functools.cache
    def by_columns(weight: Value) -> Value:
        shape = (1, 1, weight.shape[3], weight.shape[2])
        _, _, column, step = coordinates(shape)
        turned = add(nodes.View((0, 0, step, column)), weight, weight.dtype, shape)
        copy = add(nodes.Elementwise("copy"), turned, weight.dtype, shape)
        _, _, step, column = coordinates(weight.shape)
        return add(nodes.View((0, 0, column, step)), copy, weight.dtype, weight.shape)

    for node in graph.nodes:
        if isinstance(node, nodes.Matmul) and not graph.is_constant(node) and _is_one_weight(node.operands[1], graph):
            left, weight = node.operands
            if form := _form(left, weight, quantize):
                node.operands = left, packed(weight, form)
            elif weight.shape[:2] == (1, 1) and not _runs_along_depth(weight):
                node.operands = left, by_columns(weight)
        ordered.append(node)
    graph.nodes = ordered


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
    """As the weight of `nn.Linear` does, which is then read with no packing."""
    if not isinstance(view := weight.node, nodes.View):
        return False
    layout = as_strides(dot(view.index, view.operands[0].strides), axes(weight.shape))
    return layout is not None and layout[0][2] == 1
