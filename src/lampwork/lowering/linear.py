"""Matrix products."""

from __future__ import annotations

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Operand, broadcast_shapes
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import Shape, estimate, product
from lampwork.ir.views import can_read_through
from lampwork.lowering.movement import place
from lampwork.lowering.promotion import equals
from lampwork.lowering.table import Declined, lowers

_ROWS_WORTH_A_BATCH = 48
_PRODUCTS_WORTH_A_KERNEL = 2048
_LARGEST_SYSTEM = 128


def matmul(left: Array, right: Array) -> Array:
    """Multiplies matrices whose leading axes broadcast. Float16 and bfloat16 give float32."""
    b = left.builder
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if left.dtype == torch.bool:
        raise Declined
    if left.dtype not in TUNED and estimate(rows * depth * columns) >= _PRODUCTS_WORTH_A_KERNEL:
        return _plain_matmul(left, right, batch).to(left.dtype)
    if left.dtype not in TUNED:
        terms = b.reshape(left, (*left.shape, 1)) * b.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
        return b.reduce("sum", terms, [terms.rank - 2])

    result_shape = (*batch, rows, columns)
    if product(right.shape[:-2]) == 1 and _joins_cheaply(left):
        batch, rows = (), product(left.shape[:-1])
        left, right = b.reshape(left, (rows, depth)), b.reshape(right, right.shape[-2:])
    pair = (product(batch[:-1]), product(batch[-1:]))
    left = b.reshape(b.broadcast(left, (*batch, rows, depth)), (*pair, rows, depth))
    right = b.reshape(b.broadcast(right, (*batch, depth, columns)), (*pair, depth, columns))
    return b.reshape(b.emit(nodes.Matmul(), (left, right), torch.float32, (*pair, rows, columns)), result_shape)


def _plain_matmul(left: Array, right: Array, batch: Shape) -> Array:
    """Narrow integers give int32, whose low bits are their own product's."""
    b, shape = left.builder, (*batch, left.shape[-2], right.shape[-1])
    if left.dtype in (torch.uint8, torch.int16):
        left, right = left.to(torch.int32), right.to(torch.int32)
    if product(right.shape[:-2]) == 1:
        batch, left, right = (
            (),
            b.reshape(left, (product(shape[:-1]), left.shape[-1])),
            b.reshape(right, right.shape[-2:]),
        )
    (rows, depth), columns, count = left.shape[-2:], shape[-1], product(batch)
    left = b.reshape(b.broadcast(left, (*batch, rows, depth)), (count, rows, depth))
    right = b.reshape(b.broadcast(right, (*batch, depth, columns)), (count, depth, columns))
    dtype = torch.int32 if left.dtype == torch.int8 else left.dtype
    return b.reshape(b.emit(nodes.PlainMatmul(), (left, right), dtype, (count, rows, columns)), shape)


@lowers("_int_mm")
def product_of_bytes(b: Builder, out: Ref, left: Array, right: Array) -> Array:
    if (left.dtype, right.dtype) == (torch.uint8, torch.int8):  # as torchao has it where the CPU has VNNI
        centred = (left.to(torch.int32) - 128).to(torch.int8)
        return _plain_matmul(centred, right, ()) + b.reduce("sum", right.to(torch.int32), [0]) * 128
    common = left.dtype if left.dtype == right.dtype else torch.int32
    return _plain_matmul(left.to(common), right.to(common), ())


@lowers("_weight_int8pack_mm")
def product_with_int8_weight(b: Builder, out: Ref, x: Array, weight: Array, scales: Array) -> Array:
    return matmul(x, b.transpose(weight).to(x.dtype)) * scales.widen()


def _joins_cheaply(left: Array) -> bool:
    """Whether a batch should become more rows, so that the other factor is read once. That can take a copy."""
    if not isinstance(left.node, nodes.View) or estimate(left.shape[-2]) < _ROWS_WORTH_A_BATCH:
        return True
    joined = left.builder.reshape(left, (product(left.shape[:-1]), left.shape[-1]))
    return not isinstance(joined.node, nodes.View) or can_read_through(joined) or not can_read_through(left)


@lowers("matmul", "mm", "bmm", "mv", "dot", "vdot")
def product_of(b: Builder, out: Ref, left: Array, right: Array) -> Array:
    if left.dtype != right.dtype:
        raise Declined
    left = left if left.rank > 1 else b.reshape(left, (1, *left.shape))
    right = right if right.rank > 1 else b.reshape(right, (*right.shape, 1))
    return b.reshape(matmul(left, right), out.shape)


@lowers("linear")
def linear(b: Builder, out: Ref, x: Array, weight: Array, bias: Array | None) -> Array:
    result = product_of(b, out, x, b.transpose(weight) if weight.rank == 2 else weight)
    if bias is not None and bias.dtype != x.dtype:
        raise Declined
    return result if bias is None else result + bias.widen()


def _scaled_sum(b: Builder, term: Array, result: Array, beta: Operand, alpha: Operand) -> Array:
    """A `beta` of zero ignores the term, NaN and all."""
    result = result if equals(alpha, 1) else result * b.cast(alpha, result.dtype)
    if equals(beta, 0):
        return result
    if equals(beta, 1):
        return result + term.to(result.dtype)
    scale = b.cast(beta, result.dtype)
    term = b.stretch(term, result.shape)  # where beta rounds to 0, torch's tracing has not compared their sizes
    return result + scale.eq(0).select(0, term.to(result.dtype) * scale)


@lowers("addmm", "baddbmm", "addmv")
def add_product(b: Builder, out: Ref, term: Array, left: Array, right: Array, beta: Operand, alpha: Operand) -> Array:
    if term.dtype != left.dtype:
        raise Declined
    return _scaled_sum(b, term, product_of(b, out, left, right), beta, alpha)


@lowers("addbmm")
def add_products(b: Builder, out: Ref, term: Array, left: Array, right: Array, beta: Operand, alpha: Operand) -> Array:
    return _scaled_sum(b, term, b.reduce("sum", matmul(left, right), [0]), beta, alpha)


@lowers("addr")
def add_outer(b: Builder, out: Ref, term: Array, left: Array, right: Array, beta: Operand, alpha: Operand) -> Array:
    outer = b.reshape(left, (*left.shape, 1)).to(out.dtype).widen() * right.to(out.dtype).widen()
    return _scaled_sum(b, term, outer, beta, alpha)


@lowers("linalg_solve_triangular")
def solve_triangular(
    b: Builder, out: Ref, matrix: Array, given: Array, upper: bool, left: bool, is_unit: bool
) -> Array:
    """By substitution, a row at a time. It is for the many small systems of linear attention."""
    length = matrix.shape[-1]
    if (
        not isinstance(length, int)
        or not 0 < length <= _LARGEST_SYSTEM
        or matrix.dtype not in (torch.float32, torch.float64)
    ):
        raise Declined
    given = b.broadcast(given, out.shape)
    if not left:
        matrix, given, upper = b.transpose(matrix), b.transpose(given), not upper
    carried, rows = [b.full(0, out.dtype, given.shape)], given.rank - 2
    with b.loop(length, carried) as step:
        row = length - 1 - step if upper else step
        factors = b.narrow(matrix, matrix.rank - 2, row, 1)
        is_solved = b.iota(factors.shape, lambda *at: at[-1] - row if upper else row - at[-1]) > 0
        rest = b.narrow(given, rows, row, 1) - matmul(is_solved.select(factors, 0), carried[0])
        solved = rest if is_unit else rest / b.narrow(factors, matrix.rank - 1, row, 1)
        carried[0] = place(carried[0], b.copy(solved), (*[0] * rows, row, 0))
    return carried[0] if left else b.transpose(carried[0])
