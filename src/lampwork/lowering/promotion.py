"""Eager's rules for the dtype that an operator computes in."""

from __future__ import annotations

import functools

import torch

from lampwork.ir import nodes
from lampwork.ir.builder import Array, Builder, Operand
from lampwork.ir.primitives import widened


class PythonNumber(Array):
    """A scalar that promotes as a Python number does, and not as a tensor."""

    __slots__ = ()

    @staticmethod
    def of(scalar: Array) -> Array:
        return scalar.builder.append(nodes.Elementwise("copy"), (scalar,), PythonNumber(scalar.dtype, ()))[0]


def is_tensor(operand: Operand | None) -> bool:
    return isinstance(operand, Array) and not isinstance(operand, PythonNumber)


def equals(operand: Operand | None, number: float) -> bool:
    """Whether an argument is known to be this number."""
    return isinstance(operand, int | float) and operand == number


def common_dtype(*operands: Operand) -> torch.dtype:
    """Tensors with axes decide, unless a 0-d tensor or then a number is of a higher kind: bool, integer, float."""
    ranks: dict[int, list[torch.dtype]] = {0: [], 1: [], 2: []}
    for operand in operands:
        if isinstance(operand, Array) and is_tensor(operand):
            ranks[0 if operand.rank else 1].append(operand.dtype)
        elif isinstance(operand, float) or (isinstance(operand, Array) and operand.dtype.is_floating_point):
            ranks[2].append(torch.get_default_dtype())
        else:
            is_bool = isinstance(operand, bool) or (isinstance(operand, Array) and operand.dtype == torch.bool)
            ranks[2].append(torch.bool if is_bool else torch.int64)
    candidates = [functools.reduce(torch.promote_types, dtypes) for dtypes in ranks.values() if dtypes]
    return max(candidates, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))


def promote(builder: Builder, dtype: torch.dtype, *operands: Operand) -> list[Array]:
    """Casts operands to a dtype, and widens halves. Like eager, it does not round a scalar to half on the way."""
    return [
        builder.cast(one.to(dtype) if isinstance(one, Array) and one.rank else one, widened(dtype)) for one in operands
    ]
