"""Which calls a GPU leaves to torch."""

from __future__ import annotations

import torch

from lampwork.ir.aten_calls import AtenCall, Ref
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import estimate, product
from lampwork.lowering.attention_operators import PROBLEM_ARGUMENTS
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves

LARGEST_ATTENTION_DIM = 256
_PRODUCTS_WORTH_A_LIBRARY = 1 << 32
"""Calling torch takes about as long as this many multiplications do, and splits the CUDA graph."""
_FLOAT64_PRODUCTS_WORTH_A_LIBRARY = 1 << 20
_MOST_OF_FEW_ROWS = 64

_LEFT_FACTORS = dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv"), 0) | dict.fromkeys(
    ("addmm", "baddbmm", "addmv"), 1
)
_ATTENTIONS = ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
_IN_LIBRARIES = ("convolution_backward", "_fft_", "_int_mm", "_grouped_mm", "_cudnn_rnn")
_TORCHS_ATTENTIONS = tuple(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn"))
_SERIAL = ("sort", "topk", "scatter_reduce", "index_reduce", "nms", "roi_align")
"""Their lowerings take a step at a time, which suits only a CPU."""


def _name(call: AtenCall) -> str:
    return aten.name_of_target(call.operator).partition("::")[2] if isinstance(call.operator, aten.Operator) else ""


def lacks(call: AtenCall) -> bool:
    name = _name(call)
    if name in ("attention", "attention_backward"):
        return not _fits_attention(*call.arguments[-PROBLEM_ARGUMENTS:][:3:2])
    return name.removesuffix("_") in _SERIAL or name == "dequantize"


def is_for_library(call: AtenCall) -> bool:
    name, result = _name(call), next((leaf for leaf in leaves(call.result) if isinstance(leaf, Ref)), None)
    if result is None:
        return False
    if name.removesuffix("_backward") in _ATTENTIONS:
        return _is_attention_for_library(*call.arguments[name.endswith("_backward") :][:3])
    if name.startswith(_IN_LIBRARIES + _TORCHS_ATTENTIONS):
        return True
    if not result.dtype.is_floating_point:
        return False
    if name in ("convolution", "_convolution"):
        is_transposed, weight = call.arguments[6], call.arguments[1]
        return is_transposed or _is_large(result, estimate(product(weight.shape[1:])))
    if name in _LEFT_FACTORS:
        *rows, depth = map(estimate, call.arguments[_LEFT_FACTORS[name]].shape)
        return _is_large(result, depth) and (estimate(product(rows)) > _MOST_OF_FEW_ROWS or result.dtype not in TUNED)
    return False


def _is_large(result: Ref, depth: int) -> bool:
    least = _PRODUCTS_WORTH_A_LIBRARY // (result.dtype.itemsize // 2) ** 3
    return estimate(product(result.shape)) * depth >= (
        least if result.dtype in TUNED else _FLOAT64_PRODUCTS_WORTH_A_LIBRARY
    )


def _fits_attention(query: Ref, value: Ref) -> bool:
    return all(isinstance(dim, int) and dim <= LARGEST_ATTENTION_DIM for dim in (query.shape[-1], value.shape[-1]))


def _is_attention_for_library(query: Ref, key: Ref, value: Ref) -> bool:
    if not _fits_attention(query, value):
        return True
    is_long = estimate(query.shape[-2]) > _MOST_OF_FEW_ROWS and query.dtype != torch.float32
    return is_long and _is_large(query, estimate(key.shape[-2]))
