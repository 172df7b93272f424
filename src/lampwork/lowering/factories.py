"""New tensors, copies and assertions."""

from __future__ import annotations

from typing import Any

import torch

from lampwork.ir.aten_calls import DIVISION_BY_ZERO, Ref
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.primitives import widened
from lampwork.lowering.elementwise import require_representable
from lampwork.lowering.memory import WriteTarget
from lampwork.lowering.table import lowers, updates


@lowers("empty.memory_format", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def empty(b: Builder, out: Ref, *_: Any) -> Array:
    return b.empty(out.dtype, out.shape)


lowers("zeros", "zeros_like", "new_zeros", "_new_zeros_with_same_feature_meta")(lambda b, out, *_: 0)
lowers("ones", "ones_like", "new_ones")(lambda b, out, *_: 1)


@lowers("scalar_tensor")
def scalar(b: Builder, out: Ref, number: Operand, *_: Any) -> Operand:
    if out.dtype in (torch.float32, torch.float64) or not out.dtype.is_floating_point:
        require_representable(b, number, out.dtype)
    return number


@lowers("full", "full_like", "fill.Scalar", "fill.Tensor")
def full(b: Builder, out: Ref, _: Any, number: Operand, *options: Any) -> Operand:
    require_representable(b, number, out.dtype)
    return number


lowers("new_full")(lambda b, out, _, shape, number, *options: full(b, out, shape, number))


@lowers("arange.start_step")
def arange(b: Builder, out: Ref, start: Operand, end: Operand, step: Operand, *_: Any) -> Array:
    dtype = torch.float64 if out.dtype.is_floating_point else torch.int64
    return b.iota(out.shape, lambda i: i).to(dtype) * b.cast(step, dtype) + b.cast(start, dtype)


lowers("arange")(lambda b, out, *_: b.iota(out.shape, lambda i: i))
lowers("arange.start")(lambda b, out, start, end, *_: arange(b, out, start, end, 1))
lowers("eye", "eye.m")(lambda b, out, *_: b.iota(out.shape, lambda i, j: i - j).eq(0))


@lowers("linspace", "linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def linspace(b: Builder, out: Ref, start: Operand, end: Operand, *_: Any) -> Array:
    """Counts from the nearer end, so that both are exact."""
    dtype = widened(out.dtype) if out.dtype.is_floating_point else torch.float64
    first, last = (b.cast(b.cast(bound, out.dtype), dtype) for bound in (start, end))
    (steps,) = out.shape
    step, i = (last - first) / b.cast(steps - 1, dtype), b.iota(out.shape, lambda i: i)
    rising = i.eq(0).select(first, first + step * i.to(dtype))
    return ((i < steps // 2) | i.eq(0)).select(rising, last - step * (-i + (steps - 1)).to(dtype))


lowers("clone", "_to_copy", "alias_copy", "detach_copy")(lambda b, out, x, *_: x)


@updates("copy_", "copy")
def copy(b: Builder, target: WriteTarget, source: Operand, *_: Any) -> None:
    value = b.cast(source, target.dtype)
    target.write(b.reshape(value, value.shape[max(value.rank - len(target.shape), 0) :]))


@updates("zero_", "zero")
def zero(b: Builder, target: WriteTarget) -> None:
    target.write(b.cast(0, target.dtype))


@lowers("_assert_scalar", "_assert_async.msg", "_assert_async")
def assertion(b: Builder, out: None, condition: Operand, message: str = "an assertion on a tensor failed") -> None:
    if condition is not True:
        b.check(
            b.cast(condition, torch.bool), ZeroDivisionError if message == DIVISION_BY_ZERO else RuntimeError, message
        )
