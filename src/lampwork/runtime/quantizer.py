"""Calls a library's kernels for quantized weights, by address. It needs no torch, so a package can use it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from lampwork.runtime.library import Library

TYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
"""The dtypes that can be quantized, by their numbers in `lw_type`."""

_Layout, _Size, _Address = ctypes.c_int32 * 9, ctypes.c_int64, ctypes.c_void_p


class QuantizeProblem(ctypes.Structure):
    class Operand(ctypes.Structure):
        _fields_ = (("data", _Address), ("type", ctypes.c_int), ("strides", _Size * 5))

    _fields_ = (
        *(("layout", _Layout), ("weight", Operand), ("window", _Size * 3)),
        *(("scaling", _Address), ("feedback", _Address), ("span", _Size), ("packed", _Address)),
    )


class DequantizeProblem(ctypes.Structure):
    _fields_ = (
        *(("layout", _Layout), ("packed", _Address), ("scaling", _Address)),
        *(("wanted", _Address), ("count", _Size), ("floats", _Address)),
    )


class Floats(NamedTuple):
    """A weight as `[outputs, channels, z, y, x]`."""

    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]


def quantize(
    library: Library,
    layout: Sequence[int],
    weight: Floats,
    packed: int,
    threads: int,
    scaling: int = 0,
    feedback: int = 0,
    span: int = 0,
) -> None:
    operand = weight.address, TYPES[weight.dtype], tuple(weight.strides)
    problem = QuantizeProblem(tuple(layout), operand, tuple(weight.shape[2:]), scaling, feedback, span, packed)
    _run(library, "lw_quantize_now", problem, threads)


def dequantize(
    library: Library, layout: Sequence[int], packed: int, scaling: int, outputs: int, floats: int, threads: int
) -> None:
    _run(library, "lw_dequantize_now", DequantizeProblem(tuple(layout), packed, scaling, 0, outputs, floats), threads)


def _run(library: Library, name: str, problem: ctypes.Structure, threads: int) -> None:
    if library.function(name, ctypes.c_int, _Address, _Address, ctypes.c_int)(
        library.host, ctypes.addressof(problem), threads
    ):
        raise MemoryError("not enough memory for the workspace of quantizing")
