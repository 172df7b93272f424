"""Quantizes constant weights, and multiplies by quantized weights without turning them back into floats.

matmul(x, w)   ->   matmul(x, dequantize(quantize(w)))   ->   quantized_product(round(x), quantize(w))

A model that `lw.quantize` has been through starts at the second step, with its bytes as inputs.
"""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import Index, axes, coordinates, flatten, unflatten
from lampwork.ir.nodes import Graph, Node, Value, WeightFormat
from lampwork.ir.sizes import Shape, Size, dot, product, stride_along
from lampwork.schedule.passes.freezing import Freezing
from lampwork.schedule.passes.layers import Layer, layer_of
from lampwork.schedule.rewriter import Pass, Rewriter, rewrites
from lampwork.schedule.weight_formats import FOLDED, LEFT, Choice, Use, choose_formats

_Weight = tuple[Value, tuple[int, ...], Index]


# ---- from floats to bytes


def weight_quantization(freezing: Freezing) -> Pass:
    def quantize_weights(graph: Graph) -> None:
        freezing.find_constants(graph)
        layers = {node: layer for node in graph.nodes if (layer := _layer_with_constant_weight(node, graph))}
        choices = _choose(list(layers.values()), graph, freezing)
        for node in graph.nodes:
            if graph.is_constant(node) and (layer := layer_of(node)) and isinstance(layer.source.node, nodes.Input):
                graph.weight_formats.setdefault(layer.source.node.position, WeightFormat(None, FOLDED))
        inputs = {node.position: node.result for node in graph.nodes if isinstance(node, nodes.Input)}

        def rule(node: Node, rewriter: Rewriter) -> None:
            if (layer := layers.get(node)) is None or (choice := choices[layer.weight]).layout is None:
                return
            if layer.weight not in rewriter.seen and layer.source not in rewriter.stale:
                scaling = []
                if choice.scaling is not None:
                    position = freezing.scalings[choice.scaling]
                    if position not in inputs:
                        inputs[position] = rewriter.add(
                            nodes.Input(position), [], torch.float32, (len(choice.scaling),)
                        )
                    scaling = [inputs[position]]
                rewriter.seen[layer.weight] = _through_bytes(layer, choice, scaling, rewriter)
            if matrix := rewriter.seen.get(layer.weight):
                _read_instead(node, matrix, layer.expert * layer.use.columns, rewriter)

        graph.constants = set()
        Rewriter(graph).apply(Node, rule)
        graph.nodes.sort(key=lambda node: not isinstance(node, nodes.Input))

    return quantize_weights


def _layer_with_constant_weight(node: Node, graph: Graph) -> Layer | None:
    """A layer whose input is constant too is worked out once, in floats."""
    layer = layer_of(node)
    if layer is None or layer.source not in graph.constants or isinstance(layer.source.node, nodes.Dequantize):
        return None
    return layer if not graph.is_constant(node) and _arguments_behind(layer.source) else None


def _choose(layers: list[Layer], graph: Graph, freezing: Freezing) -> dict[_Weight, Choice]:
    assert freezing.quantize is not None
    choices: dict[_Weight, Choice] = {}
    uses: dict[_Weight, Use] = {}
    for layer in sorted(layers, key=lambda layer: layer.use.kind == "embedding"):
        given = [freezing.choices[n] for n in _arguments_behind(layer.source) if n in freezing.choices]
        if kept := [choice for choice in given if choice.layout is None]:
            choices[layer.weight] = kept[0]
        elif given and _is_as_calibrated(layer, given[0]):
            choices[layer.weight] = given[0]
        elif obstacle := layer.use.obstacle_without_calibration:
            choices[layer.weight] = Choice(reason=obstacle)
        else:
            uses[layer.weight] = layer.use
    choices |= {key: Choice(uses[key].layout(one)) for key, one in choose_formats(uses, freezing.quantize).items()}

    for (source, _, _), choice in choices.items():
        found = WeightFormat(choice.layout.format.name if choice.layout else None, choice.reason)
        graph.weight_formats.update(dict.fromkeys(_arguments_behind(source), found))
    return choices


def _is_as_calibrated(layer: Layer, choice: Choice) -> bool:
    assert choice.layout is not None
    if not isinstance(layer.source.node, nodes.Input) or layer.use.layout(choice.layout.format) != choice.layout:
        return False
    column_stride = stride_along(dot(layer.element, layer.source.strides), axes(layer.shape)[0])
    return layer.source.elements == choice.layout.weights and (column_stride == 1) == choice.is_transposed


def _arguments_behind(value: Value) -> list[int]:
    found, seen = [value.node], {value}
    for node in found:
        found += (operand.node for operand in node.operands if operand not in seen)
        seen.update(node.operands)
    return [node.position for node in found if isinstance(node, nodes.Input)]


def _through_bytes(layer: Layer, choice: Choice, scaling: list[Value], rewriter: Rewriter) -> Value:
    layout = choice.layout
    assert layout is not None
    weight = rewriter.view(layer.source, layer.shape, layer.element)
    packed = rewriter.add(nodes.Quantize(layout, choice.tag), [weight, *scaling], torch.uint8, (layout.bytes,))
    return rewriter.add(nodes.Dequantize(layout, bool(scaling)), [packed, *scaling], torch.float32, layout.matrix)


def _read_instead(node: Node, matrix: Value, first_row: Size, rewriter: Rewriter) -> None:
    place = 0 if isinstance(node, nodes.Gather) else 1
    old = node.operands[place]
    at = coordinates(old.shape)
    index = (first_row + at[3], at[2]) if isinstance(node, nodes.Matmul) else (at[0], flatten(at[1:], old.shape[1:]))
    new = _cast(rewriter.view(matrix, old.shape, index), old.dtype, rewriter)
    node.operands = (*node.operands[:place], new, *node.operands[place + 1 :])


def _cast(value: Value, dtype: torch.dtype, rewriter: Rewriter) -> Value:
    return value if value.dtype == dtype else rewriter.add(nodes.Elementwise("cast"), [value], dtype, value.shape)


# ---- products of bytes


@rewrites(Node)
def use_quantized_weights(node: Node, rewriter: Rewriter) -> None:
    if isinstance(node, nodes.Dequantize) and isinstance(packed := node.operands[0].node, nodes.Input):
        rewriter.graph.weight_formats[packed.position] = WeightFormat(node.layout.format.name)
    if (layer := layer_of(node)) is None:
        return
    weight = layer.source.node
    if isinstance(weight, nodes.Input):
        rewriter.graph.weight_formats.setdefault(
            weight.position, WeightFormat(None, layer.use.obstacle_without_calibration or LEFT)
        )
    if not isinstance(weight, nodes.Dequantize) or weight.takes_rows or not rewriter.stale.isdisjoint(weight.operands):
        return
    if not layer.is_whole or layer.use.layout(weight.layout.format) != weight.layout:
        return
    if isinstance(node, nodes.Gather):
        replacement = _take_rows(node, weight, rewriter)
    elif isinstance(node, nodes.Convolution):
        replacement = _convolve(node, weight, rewriter)
    else:
        left, multiplying = (
            node.operands[0],
            nodes.QuantizedProduct(weight.layout, expert=layer.expert if layer.use.kind == "experts" else None),
        )
        sums = _multiply(left, tuple(range(4)), weight, multiplying, product(left.shape[:3]), rewriter)
        replacement = _unfold(sums, node.result.shape, tuple(range(4)), rewriter)
    if node.result.pinned is not None or node.result in rewriter.written:
        replacement = rewriter.copy(replacement)
        replacement.pinned = node.result.pinned
    rewriter.replace(replacement)


def _take_rows(node: nodes.Gather, weight: nodes.Dequantize, rewriter: Rewriter) -> Value:
    positions, shape = node.operands[1], node.result.shape
    count = product(shape[:-1])
    rows = rewriter.view(positions, (count,), (*unflatten(coordinates((count,))[0], shape[:-1]), 0))
    taking = nodes.Dequantize(weight.layout, weight.has_scaling, takes_rows=True)
    floats = rewriter.add(taking, [*weight.operands, rows], torch.float32, (count, shape[-1]))
    return _cast(_unfold(floats, shape, tuple(range(len(shape))), rewriter), node.result.dtype, rewriter)


def _convolve(node: nodes.Convolution, weight: nodes.Dequantize, rewriter: Rewriter) -> Value:
    (image, filters), shape, channels_last = node.operands, node.result.shape, (0, 2, 3, 4, 1)
    sizes = image.shape[0], image.shape[2:], shape[2:], filters.shape[2:]
    windows = nodes.Windows(*sizes, node.stride, node.padding, node.dilation)
    rows = shape[0] * product(shape[2:])
    sums = _multiply(image, channels_last, weight, nodes.QuantizedProduct(weight.layout, windows), rows, rewriter)
    return _unfold(sums, shape, channels_last, rewriter)


def _multiply(
    x: Value,
    order: tuple[int, ...],
    weight: nodes.Dequantize,
    node: nodes.QuantizedProduct,
    rows: Size,
    rewriter: Rewriter,
) -> Value:
    """`order` puts the dimensions of the activations so that the channels are last."""
    packed, *scaling = weight.operands
    layout = node.factor
    shape = (product(x.shape[dimension] for dimension in order[:-1]), x.shape[order[-1]])
    row, channel = coordinates(shape)
    leading = unflatten(row, tuple(x.shape[dimension] for dimension in order[:-1]))
    index = tuple((*leading, channel)[order.index(dimension)] for dimension in range(x.rank))
    if (key := (x, order, layout.activations, *scaling)) not in rewriter.seen:
        matrix, size = rewriter.view(x, shape, index), layout.activations.bytes(shape[0])
        rewriter.seen[key] = rewriter.add(nodes.Round(layout.activations), [matrix, *scaling], torch.uint8, (size,))
    operands = [rewriter.seen[key], packed, *([] if layout.is_rotated else scaling)]
    return rewriter.add(node, operands, torch.float32, (rows, layout.groups * layout.columns))


def _unfold(matrix: Value, shape: Shape, order: tuple[int, ...], rewriter: Rewriter) -> Value:
    """A matrix as a tensor whose dimensions, in some order, are its rows and then its columns."""
    at = [coordinates(shape)[dimension] for dimension in order]
    row = flatten(tuple(at[:-1]), tuple(shape[dimension] for dimension in order[:-1]))
    return rewriter.view(matrix, shape, (row, at[-1]))
