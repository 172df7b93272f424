"""Runs a graph in torch, one node at a time. It is slow, and says what the generated C must compute."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.ir import attention, nodes, pages, quantization
from lampwork.ir.aten_calls import CPU
from lampwork.ir.formats import Layout
from lampwork.ir.indexing import Index, dense_strides
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.primitives import CONVERSIONS, PRIMITIVES
from lampwork.ir.sizes import Atom, Axis, Expr, Maximum, Shape, Size, Symbol, as_atom, dot, evaluate
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves, map_leaves


def interpret(graph: Graph, arguments: Sequence[Any], device: torch.device = CPU) -> tuple[Any, ...]:
    interpreter = _Interpreter(arguments)
    for symbol, (position, attribute, dimension) in graph.symbols.items():
        argument = arguments[position]
        interpreter.symbols[symbol] = argument if attribute == "value" else getattr(argument, attribute)(dimension)
    last = graph.nodes[-1]
    assert isinstance(last, nodes.Return)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), device:
        interpreter.run_all(graph.nodes[:-1], nodes.enclosing_loops(graph))
        return tuple(interpreter.present(last.outputs, last))


class _Interpreter:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self.symbols: dict[Atom, int] = {}
        self.tensors: dict[Value, Tensor] = {}

    def size(self, size: Size) -> int:
        return evaluate(size, self.symbols)

    def sizes(self, shape: Shape) -> list[int]:
        return [self.size(size) for size in shape]

    def run_all(self, block: Sequence[Node], loops: Mapping[Node, tuple[nodes.Loop, ...]]) -> None:
        for node in (one for one in block if loops[one] == loops[block[0]]):
            if isinstance(node, nodes.EndLoop):
                continue
            self.run(node)
            if isinstance(node, nodes.Loop):
                body = [one for one in block if node in loops[one]]
                end = block[block.index(node) + len(body) + 1]
                for step in itertools.count() if node.count is None else range(self.size(node.count)):
                    if node.count is None and not self.tensors[node.result]:
                        break
                    self.symbols[node.counter] = step
                    self.run_all(body, loops)
                self.tensors.update(zip(end.results, map(self.tensors.__getitem__, node.results), strict=True))

    def run(self, node: Node) -> None:
        operands = [self.tensors[operand] for operand in node.operands]
        self.tensors.update((new, self.tensors[old]) for old, new in node.overwrites)
        match node:
            case nodes.Input():
                given = self.arguments[node.position].detach()
                length = max(self.size(node.result.shape[0]), 0) if given.numel() else 0
                self.tensors[node.result] = aten.window(given, node.result.dtype, (length,), (1,), 0, False, False)
            case nodes.Loop():
                pass
            case nodes.Scatter():
                self.scatter(node, *operands)
            case nodes.Check():
                if not operands[0].all():
                    details = [int(detail[~operands[0]][0]) for detail in operands[1:]]
                    raise node.error(node.message.format(*details) if details else node.message)
            case nodes.ReadSize():
                self.symbols[node.symbol] = int(operands[0])
            case nodes.HostCall():
                self.call(node)
            case nodes.Attention():
                for value, tensor in zip(node.results, self.attend(node, operands), strict=False):
                    self.store(value, tensor)
            case nodes.StorePages():
                pool, keys, values, places = operands
                record = pages.record_length(keys.shape[2], values.shape[2], pool.dtype)
                pages.store(pool.view(-1, keys.shape[1], record), keys, values, places)
            case nodes.PagedAttention():
                query, pool, ends, lengths, table, *sinks = operands
                indices, dim = (ends, lengths, table), self.size(node.result.shape[2])
                self.store(node.result, pages.attend(query, pool, *indices, next(iter(sinks), None), dim, node.sight))
            case nodes.Fourier():
                for value, part in zip(node.results, _transform(node.is_inverse, *operands), strict=True):
                    self.store(value, part[:, : self.size(value.shape[1])])
            case nodes.Quantize():  # which bytes are best is the quantizer's choice, so the floats stand for them
                self.tensors[node.result] = operands[0]
            case nodes.Round():  # and its bytes are held as the values that they stand for
                self.tensors[node.result] = quantization.rounded(operands[0], node.activations, *operands[1:])
            case _:
                self.store(node.result, self.compute(node, operands))

    def store(self, value: Value, tensor: Tensor) -> None:
        stored = torch.empty_strided(
            self.sizes(value.shape), self.sizes(value.strides), dtype=value.dtype, device=tensor.device
        )
        self.tensors[value] = stored.copy_(tensor)

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        shape, dtype = self.sizes(node.result.shape), node.result.dtype
        match node:
            case nodes.Empty():
                return torch.zeros((), dtype=dtype)
            case nodes.Constant():
                return torch.tensor(node.number, dtype=dtype)
            case nodes.Iota():
                return self.evaluate(node.formula, _grid(shape))
            case nodes.Elementwise():
                extra = (dtype,) if node.primitive in CONVERSIONS else ()
                return PRIMITIVES[node.primitive].reference(*operands, *extra)
            case nodes.View() | nodes.Gather():
                source, *positions = operands
                return source.reshape(-1)[self.locate(node.index, node.operands[0], shape, positions)]
            case nodes.Reduce():
                return _reduce(node.reduction, operands[0].reshape(*shape, math.prod(operands[0].shape[len(shape) :])))
            case nodes.Scan():
                return _scan(node.primitive, operands[0])
            case nodes.Sort():
                return operands[0].argsort(stable=True, dim=-1, descending=node.descending)
            case nodes.Matmul():
                return operands[0].double() @ operands[1].double()
            case nodes.PlainMatmul():
                return operands[0].to(dtype) @ operands[1].to(dtype)
            case nodes.Pack():
                return operands[0]
            case nodes.Convolution():
                return self.convolve(node, node.result.shape[2:], node.groups, *operands)
            case nodes.Dequantize():
                weight = _as_floats(node.layout, *operands[: 1 + node.has_scaling]).flatten(1)
                return weight[operands[-1]] if node.takes_rows else weight
            case nodes.QuantizedProduct():
                return self.multiply_quantized(node, *operands[:2])
        raise NotImplementedError(type(node).__name__)

    def multiply_quantized(self, node: nodes.QuantizedProduct, rows: Tensor, packed: Tensor) -> Tensor:
        scaling = [self.tensors[one] for one in node.operands[0].node.operands[1:]]
        weight = _as_floats(node.layout, packed, *scaling)
        if node.expert is not None:
            weight = weight.unflatten(0, (node.layout.groups, -1))[self.size(node.expert)]
        if (windows := node.windows) is None:
            return rows.double() @ weight.flatten(1).double().T
        image = rows.reshape(*self.sizes((windows.batch, *windows.in_size)), rows.shape[1]).movedim(-1, 1)
        filters = weight.reshape(*weight.shape[:2], *self.sizes(windows.window))
        return self.convolve(windows, windows.out_size, node.layout.groups, image, filters).movedim(1, -1).flatten(0, 3)

    def convolve(
        self, how: nodes.Convolution | nodes.Windows, out_size: Shape, groups: Size, image: Tensor, weight: Tensor
    ) -> Tensor:
        stride, before, dilation, outputs = map(self.sizes, (how.stride, how.padding, how.dilation, out_size))
        margins: list[int] = []
        for axis in (-1, -2, -3):
            reach = (outputs[axis] - 1) * stride[axis] + (weight.shape[axis] - 1) * dilation[axis] + 1
            margins += before[axis], max(reach - before[axis] - image.shape[axis], 0)
        padded = torch.constant_pad_nd(image.double(), margins)
        result = torch.conv3d(padded, weight.double(), None, stride, 0, dilation, self.size(groups))
        return result[..., : outputs[-3], : outputs[-2], : outputs[-1]]

    def evaluate(self, size: Size, coordinates: Sequence[Tensor]) -> Tensor:
        def of_atom(atom: Atom) -> Tensor:
            if isinstance(atom, Axis):
                return coordinates[atom.number]
            if isinstance(atom, Symbol):
                return torch.tensor(self.symbols[atom])
            first, second = (self.evaluate(operand, coordinates) for operand in atom.operands)
            return torch.maximum(first, second) if isinstance(atom, Maximum) else first // second.where(second != 0, 1)

        terms = size.terms if isinstance(size, Expr) else (((), size),)
        return torch.as_tensor(sum(math.prod(map(of_atom, atoms)) * factor for atoms, factor in terms))

    def locate(self, index: Index, indexed: Value, shape: list[int], positions: Sequence[Tensor]) -> Tensor:
        """The row-major position in `indexed` that each element of `shape` maps to."""
        coordinates = [*_grid(shape), *positions]
        for size, limit in zip(index, self.sizes(indexed.shape), strict=True):
            coordinate = self.evaluate(size, coordinates).expand(shape)
            assert ((coordinate >= 0) & (coordinate < limit)).all(), f"{size} leaves an axis of size {limit}"
        return self.evaluate(dot(index, dense_strides(indexed.shape)), coordinates).expand(shape)

    def scatter(self, node: nodes.Scatter, base: Tensor, updates: Tensor, *positions: Tensor) -> None:
        places = self.locate(node.index, node.operands[0], list(updates.shape), positions).reshape(-1)
        flat, updates = base.reshape(-1).clone(), updates.reshape(-1)
        if node.combine is None and len(places.unique()) == len(places):
            flat[places] = updates
        else:
            combine = PRIMITIVES[node.combine].reference if node.combine else lambda _, new: new
            for place, update in zip(places.tolist(), updates, strict=True):
                flat[place] = combine(flat[place], update)
        base.copy_(flat.view(base.shape))

    def attend(self, node: nodes.Attention, operands: list[Tensor]) -> Sequence[Tensor]:
        named = dict(zip(node.roles, operands, strict=True))
        left, right, from_end, grid = node.pattern
        grid = tuple(attention.Neighborhood._make((*self.sizes(axis[:4]), axis.causal)) for axis in grid)
        pattern = attention.Pattern(self.size(left), self.size(right), from_end, grid)
        dense = attention.formula(pattern, float(named["scale"]), node.softcap or None, node.fill)
        sequences = attention.Sequences(*map(named.get, attention.Sequences._fields))

        def forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Any:
            return attention.by_sequence(
                dense, query, key, value, named.get("mask") if mask is None else mask, sequences
            )

        inputs = [named[role].transpose(1, 2).double() for role in ("query", "key", "value")]
        if not isinstance(node, nodes.AttentionBackward):
            return list(forward(*inputs))
        if len(node.results) > len(inputs):
            inputs.append(named["mask"].double().contiguous())
        to_sum = named.get("grad_log_sum_exp", torch.zeros_like(named["log_sum_exp"]))
        grads = named["grad_output"].transpose(1, 2).double(), to_sum.double()
        return list(torch.autograd.functional.vjp(forward, tuple(inputs), grads)[1])

    def present(self, tree: Any, node: Node) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, nodes.Window):
                tensor = self.tensors[node.operands[leaf.operand]]
                offset = tensor.storage_offset() * tensor.itemsize // leaf.dtype.itemsize + self.size(leaf.offset)
                geometry = (offset, self.sizes(leaf.shape), self.sizes(leaf.strides))
                window = tensor.new_empty(0, dtype=leaf.dtype).set_(tensor.untyped_storage(), *geometry)
                window = window.conj() if leaf.conjugate else window
                return window._neg_view() if leaf.negative else window
            if isinstance(leaf, nodes.Item):
                return self.tensors[node.operands[leaf.operand]].item()
            return self.size(leaf) if isinstance(leaf, Expr) else leaf

        return map_leaves(convert, tree)

    def call(self, node: nodes.HostCall) -> None:
        with CPU:
            returned = node.function(*self.present(node.arguments, node), **self.present(node.keywords, node))
        for value, place in zip(node.results[len(node.written) :], node.kept, strict=True):
            leaf = leaves(returned)[place]
            tensor = leaf if isinstance(leaf, Tensor) else torch.tensor(leaf or 0, dtype=value.dtype)
            for size, actual in zip(value.shape, tensor.shape, strict=False):
                if (symbol := as_atom(size)) and symbol in node.learns:
                    self.symbols[symbol] = actual
            self.store(value, tensor if tensor.dim() == value.rank else tensor.new_zeros(()))


def _as_floats(layout: Layout, weight: Tensor, scaling: Tensor | None = None) -> Tensor:
    return quantization.dequantize(weight, layout, scaling) if weight.dtype == torch.uint8 else weight.float()


def _transform(is_inverse: bool, real: Tensor, imaginary: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows = torch.complex(real.double(), (torch.zeros_like(real) if imaginary is None else imaginary).double())
    if rows.numel():
        rows = torch.fft.ifft(rows, norm="forward") if is_inverse else torch.fft.fft(rows)
    return rows.real, rows.imag


def _grid(shape: list[int]) -> list[Tensor]:
    return [torch.arange(size).view(-1 if size else 0, *[1] * (len(shape) - 1 - n)) for n, size in enumerate(shape)]


def _reduce(reduction: nodes.Reduction, rows: Tensor) -> Tensor:
    if reduction in ("argmax", "argmin"):
        rows = rows.to(torch.uint8) if rows.dtype == torch.bool else rows
        return rows.argmax(-1) if reduction == "argmax" else rows.argmin(-1)
    if reduction in ("maximum", "minimum"):
        if rows.dtype == torch.bool:
            return rows.any(-1) if reduction == "maximum" else rows.all(-1)
        return rows.amax(-1) if reduction == "maximum" else rows.amin(-1)
    if reduction == "product":
        return rows.prod(-1)
    wide = rows.double() if rows.is_floating_point() else rows
    return (wide * wide if reduction == "sum_of_squares" else wide).sum(-1)


def _scan(primitive: str, rows: Tensor) -> Tensor:
    result = rows.clone()
    for column in range(1, rows.shape[-1]):
        result[..., column] = PRIMITIVES[primitive].reference(result[..., column - 1], rows[..., column])
    return result
