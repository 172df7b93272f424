"""Keeps a mask as bits between the forward pass and the backward.

A mask is cut into eight runs of equal length, and byte `i` has element `i` of each. So no bit moves between lanes.
"""

from __future__ import annotations

import functools
import operator

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.sizes import minimum
from lampwork.ir.training_operators import BITS
from lampwork.lowering.table import lowers


@lowers("lampwork::pack_bits")
def pack(b: Builder, out: Ref, mask: Array) -> Array:
    (count,), (length,) = mask.shape, out.shape

    def place(bit: int) -> Array:
        is_whole = count == length * BITS
        run = b.view(
            mask, (length,), lambda i: [bit * length + i if is_whole else minimum(bit * length + i, count - 1)]
        )
        return run.select(b.cast(1 << bit, torch.float32), 0)

    return functools.reduce(operator.add, map(place, range(BITS))).to(torch.int32)


@lowers("lampwork::unpack_bits")
def unpack(b: Builder, out: Ref, bits: Array) -> Array:
    """It is always stored, since a kernel that took it in would divide to find each byte."""
    places = b.cast(1, torch.int32).apply("shift_left", b.iota((BITS, 1), lambda bit, _: bit).to(torch.int32))
    runs = b.overwrite(b.empty(torch.bool, (BITS, *bits.shape)), (bits.to(torch.int32) & places).ne(0))
    return b.narrow(b.reshape(runs, (runs.elements,)), 0, 0, out.shape[0])
