"""Checks that a graph obeys the rules of `nodes`. A failure is a bug in Lampwork."""

from __future__ import annotations

import functools
import itertools

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import Index
from lampwork.ir.nodes import Graph, Node, Value
from lampwork.ir.primitives import COMPUTED, CONVERSIONS, FLOATS, PRIMITIVES, TUNED
from lampwork.ir.printer import format_node
from lampwork.ir.sizes import Shape, Symbol, axes_of, symbols_of


class InvalidGraphError(AssertionError):
    """A lowering or a pass made a graph that breaks a rule."""


def verify(graph: Graph, stage: str) -> None:
    usable: set[Value] = set()
    symbols = set(graph.symbols)
    outside: list[tuple[set[Value], set[Symbol]]] = []
    for position, node in enumerate(graph.nodes):
        fault = _dataflow_fault(node, usable, symbols) or _type_fault(node)
        if isinstance(node, nodes.Loop):
            outside.append((usable - set(node.results), set(symbols)))
            symbols.add(node.counter)
        elif isinstance(node, nodes.EndLoop):
            before, symbols = outside.pop()
            fault = fault or (None if before <= usable else "the loop writes to something that it does not carry")
            usable = before | set(node.results)
        if isinstance(node, nodes.Return) != (position == len(graph.nodes) - 1 and not outside):
            fault = "a graph must end with its only Return"
        if fault:
            names: dict[Value, str] = {}
            text = [format_node(earlier, names) for earlier in graph.nodes[: position + 1]][-1]
            where = f" ({node.origin.file}:{node.origin.line})" if node.origin else ""
            raise InvalidGraphError(f"after {stage}: {fault}: {text}{where}")


def _dataflow_fault(node: Node, usable: set[Value], symbols: set[Symbol]) -> str | None:
    if not usable.issuperset(node.operands):
        return "an operand is undefined, or has been overwritten"
    if any(result.node is not node or result in usable for result in node.results):
        return "a result belongs to another node"
    for old, new in node.overwrites:
        if (old.dtype, old.shape, old.pinned, old.innermost) != (new.dtype, new.shape, new.pinned, new.innermost):
            return "a write changes its target's type"
        usable.discard(old)
    usable.update(node.results)

    mentioned = _symbols_in(*(result.shape for result in node.results), getattr(node, "index", ()))
    if isinstance(node, nodes.HostCall):
        symbols.update(node.learns)
    elif isinstance(node, nodes.ReadSize):
        symbols.add(node.symbol)
    return None if mentioned <= symbols else f"nothing defines {mentioned - symbols}"


@functools.lru_cache(4096)
def _symbols_in(*shapes: Shape) -> set[Symbol]:
    return symbols_of(*itertools.chain(*shapes))


def _type_fault(node: Node) -> str | None:
    match node:
        case nodes.Elementwise():
            return _elementwise_fault(node)
        case nodes.View() | nodes.Gather():
            source, *positions = node.operands
            return _index_fault(node.index, source, node.result, positions)
        case nodes.Scatter():
            base, updates, *positions = node.operands
            return _index_fault(node.index, base, updates, positions)
        case nodes.Reduce() | nodes.Scan() | nodes.Sort():
            (operand,) = node.operands
            if operand.dtype not in COMPUTED or operand.shape[: node.result.rank] != node.result.shape:
                return "the operand does not fit the result"
        case nodes.Matmul():
            left, right = node.operands
            batch = (1, 1) if isinstance(right.node, nodes.Pack) else left.shape[:2]
            if left.rank != 4 or right.shape != (*batch, left.shape[3], node.result.shape[3]):
                return "the factors' shapes do not fit"
            return _tuned_fault(*(one for one in node.operands if one.dtype != torch.int8))
        case nodes.PlainMatmul():
            left, right = node.operands
            if (left.dtype, left.shape[::2]) != (right.dtype, right.shape[:2]):
                return "the factors do not fit"
        case nodes.Fourier() if any(one.dtype not in FLOATS or one.rank != 2 for one in node.operands):
            return "it takes rows of float32 or float64"
        case nodes.Convolution():
            return _tuned_fault(*node.operands) if all(value.rank == 5 for value in node.operands) else "not 5 axes"
        case nodes.Round():
            matrix = node.operands[0]
            is_matrix = isinstance(matrix.node, nodes.View) and matrix.shape[1:] == (node.activations.width,)
            return _tuned_fault(matrix) if is_matrix else "it takes a view with a column for each channel"
        case nodes.QuantizedProduct():
            rounding, packed = node.operands[0].node, node.operands[1]
            if getattr(rounding, "activations", None) != node.factor.activations or packed.bytes != node.layout.bytes:
                return "the factors are not in the product's format"
        case nodes.Attention():
            return (
                _tuned_fault(*node.operands[:3]) if len(node.roles) == len(node.operands) else "an operand has no role"
            )
        case nodes.Check() if node.operands[0].dtype != torch.bool:
            return "the condition is not boolean"
        case nodes.ReadSize() if (node.operands[0].dtype, node.operands[0].shape) != (torch.int64, ()):
            return "a size must be an int64 scalar"
        case nodes.HostCall() | nodes.Return() if any(value.pinned is None for value in node.operands + node.results):
            return "torch sees a value that is not pinned"
    return None


def _elementwise_fault(node: nodes.Elementwise) -> str | None:
    primitive, result = PRIMITIVES[node.primitive], node.result
    if len(node.operands) != primitive.arity:
        return f"it takes {primitive.arity} operands"
    if any(operand.shape not in (result.shape, ()) for operand in node.operands):
        return "an operand has another shape"
    dtypes = [operand.dtype for operand in node.operands]
    if node.primitive == "select" and dtypes.pop(0) != torch.bool:
        return "the condition is not boolean"
    if len(set(dtypes)) > 1 or dtypes[0] not in primitive.dtypes:
        return f"it does not take {dtypes}"
    if node.primitive not in CONVERSIONS and result.dtype != (torch.bool if primitive.predicate else dtypes[0]):
        return "the result has the wrong dtype"
    return None


def _index_fault(index: Index, indexed: Value, walked: Value, positions: list[Value]) -> str | None:
    if len(index) != indexed.rank or indexed.dtype != walked.dtype:
        return "the index does not fit what it indexes"
    if any((value.dtype, value.shape) != (torch.int64, walked.shape) for value in positions):
        return "positions must be int64, one for each element"
    return _axis_fault(index, walked.shape, len(positions))


def _axis_fault(index: Index, shape: Shape, positions: int) -> str | None:
    for axis in (axis for size in index for axis in axes_of(size)):
        if axis.number >= len(shape) + positions or (axis.number < len(shape) and axis.extent != shape[axis.number]):
            return f"{axis} is no axis of this node"
    return None


def _tuned_fault(*operands: Value) -> str | None:
    return None if all(operand.dtype in TUNED for operand in operands) else "a tuned kernel does not take this dtype"
