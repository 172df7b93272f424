"""Quantizes a tensor and turns it back, outside any graph. Compiled graphs link the same C."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lampwork.ir import quantization
from lampwork.ir.formats import Layout
from lampwork.lowering.quantized import LIBRARY, checked_layout
from lampwork.runtime import quantizer
from lampwork.runtime.library import Library
from lampwork.support import config
from lampwork.support.dtypes import name_of
from lampwork.support.errors import ToolchainError
from lampwork.support.pytorch import aten
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.targets.cpu.toolchain import build_library

_SOURCE = f"""#include "program.h"
#include "quantized.h"
const lw_program lw_this_program;
_Static_assert(sizeof(lw_quantize_problem) == {ctypes.sizeof(quantizer.QuantizeProblem)}, "as in Python");
_Static_assert(sizeof(lw_dequantize_problem) == {ctypes.sizeof(quantizer.DequantizeProblem)}, "as in Python");
"""


def pack(weight: Tensor, layout: Layout, scaling: Tensor | None = None, feedback: Tensor | None = None) -> Tensor:
    """The bytes of `[outputs, channels, ...]`. The other two are contiguous, and `quantized.h` says what they are."""
    weight = with_five_axes(weight.detach().cpu().resolve_neg(), layout)
    aten.require_memory(weight)
    packed = torch.empty(layout.bytes, dtype=torch.uint8, device="cpu")
    floats = quantizer.Floats(weight.data_ptr(), name_of(weight.dtype), weight.shape, weight.stride())
    calibrated = _address(scaling), _address(feedback), 0 if feedback is None else feedback.shape[-1]
    quantizer.quantize(_library(), layout.words, floats, packed.data_ptr(), torch.get_num_threads(), *calibrated)
    return packed


def with_five_axes(weight: Tensor, layout: Layout) -> Tensor:
    """Experts have their outputs in two axes."""
    weight = weight if len(weight) == layout.matrix[0] else weight.flatten(0, 1)
    return weight[(slice(None), slice(None), *[None] * (5 - weight.dim()))]


def unpack(packed: Tensor, scaling: Tensor | None, layout: Layout) -> Tensor:
    """The float32 matrix. A saved model also runs on a GPU, and where there is no C compiler."""
    packed, scaling = packed.contiguous(), None if scaling is None else scaling.contiguous()
    if not (packed.is_cpu and (scaling is None or scaling.is_cpu) and _can_build()):
        return quantization.dequantize(packed, layout, scaling).flatten(1)
    aten.require_memory(packed)
    floats = packed.new_empty(layout.matrix, dtype=torch.float32)
    addresses = packed.data_ptr(), _address(scaling), len(floats), floats.data_ptr()
    quantizer.dequantize(_library(), layout.words, *addresses, torch.get_num_threads())
    return floats


def _dequantize(
    packed: Tensor,
    scaling: Tensor | None,
    words: Sequence[int],
    shape: Sequence[int],
    transposed: bool,
    dtype: torch.dtype,
) -> Tensor:
    with torch.autocast(packed.device.type, enabled=False):
        matrix = unpack(packed, scaling, checked_layout(words, packed, scaling))
    return (matrix.T if transposed else matrix).to(dtype).contiguous().view(shape)


def _describe(
    packed: Tensor,
    scaling: Tensor | None,
    words: Sequence[int],
    shape: Sequence[int],
    transposed: bool,
    dtype: torch.dtype,
) -> Tensor:
    return packed.new_empty(shape, dtype=dtype)


LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("lampwork::dequantize", _describe, lib=LIBRARY)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def _can_build() -> bool:
    try:
        return bool(_library())
    except ToolchainError:
        return False


@functools.cache
def _library() -> Library:
    options = config.resolve()
    flags, support = choose_instruction_set(options.cpu_target).flags, (*c_files.RUNTIME, *c_files.QUANTIZER)
    return Library(build_library([_SOURCE], flags, options, support=support), aten.parallel_entry())
