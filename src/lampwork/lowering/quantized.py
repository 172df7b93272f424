"""The operator by which a quantized layer reads its weight. `quantization/kernels.py` runs it in eager code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.formats import Layout
from lampwork.lowering.table import lowers
from lampwork.support.pytorch.aten import Operator

LIBRARY = torch.library.Library("lampwork", "FRAGMENT")
LIBRARY.define(
    "dequantize(Tensor packed, Tensor? scaling, int[] layout, int[] shape, bool transposed, ScalarType dtype)"
    " -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
DEQUANTIZE: Operator = torch.ops.lampwork.dequantize.default
"""The layout is its `words`. A weight that is `transposed` is `[channels, outputs]`."""


def checked_layout(words: Sequence[int], packed: Any, scaling: Any) -> Layout:
    """The kernels trust a layout for every address, so the tensors must be just what it says."""
    layout = Layout.from_words(words)
    if (packed.dtype, tuple(packed.shape)) != (torch.uint8, (layout.bytes,)):
        raise ValueError(f"a weight in {layout} is {layout.bytes} bytes, not {packed.dtype} {list(packed.shape)}")
    expected = torch.float32, (2 * layout.activations.width,)
    if (scaling.dtype, tuple(scaling.shape)) != expected if scaling is not None else not layout.is_rotated:
        raise ValueError(f"the scaling of a weight in {layout} must be {expected[1][0]} values of float32")
    return layout


@lowers("lampwork::dequantize")
def dequantize(
    b: Builder, out: Ref, packed: Array, scaling: Array | None, words: Sequence[int], _: Any, transposed: bool, __: Any
) -> Array:
    node = nodes.Dequantize(checked_layout(words, packed, scaling), has_scaling=scaling is not None)
    matrix = b.emit(node, [packed, *([] if scaling is None else [scaling])], torch.float32, node.layout.matrix)
    return b.transpose(matrix) if transposed else b.reshape(matrix, out.shape)
