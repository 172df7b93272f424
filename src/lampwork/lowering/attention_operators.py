"""The two operators behind `lampwork.attention`: their schemas, and what their indices must satisfy.

`attn/operators.py` gives them their kernels for eager code, and `lowering/attention.py` lowers them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir.aten_calls import AtenCall
from lampwork.ir.attention import Neighborhood, Pattern
from lampwork.support.pytorch.aten import Operator

_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_offsets, Tensor? key_offsets, "
    "Tensor? block_table, Tensor? key_lengths, Tensor? maxima, float? scale, float? softcap, str causal, "
    "SymInt[] window, SymInt[] grid, str backend"
)
_FORWARD = "Tensor output, Tensor lse, Tensor grad_output, Tensor? grad_lse, bool to_mask"
PROBLEM_ARGUMENTS = _PROBLEM.count(",") + 1
_MAXIMA = -7
"""Its place among the arguments of either operator."""

LIBRARY = torch.library.Library("lampwork", "FRAGMENT")
LIBRARY.define(f"attention({_PROBLEM}) -> (Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.define(
    f"attention_backward({_FORWARD}, {_PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ATTENTION: Operator = torch.ops.lampwork.attention.default
ATTENTION_BACKWARD: Operator = torch.ops.lampwork.attention_backward.default
"""Returns the gradients of query, key, value and mask. The last is empty unless `to_mask`."""

LARGEST_DIM_WITH_GRADIENTS = 512
"""What the workspace of the native backward kernel holds."""

# Each takes the offending numbers, in eager code and in compiled code alike.
OFFSETS_START = "{side}_offsets must start at 0, not {{}}"
OFFSETS_FALL = "{side}_offsets must not fall, but entry {{}} is {{}} and the next is {{}}"
OFFSETS_OVERRUN = "{side}_offsets end at {{}}, but the {side} has {{}} tokens"
MAXIMUM_TOO_SMALL = "max_{side} is {{}}, but sequence {{}} has length {{}}"
LENGTH_OUT_OF_RANGE = "key_lengths[{}] is {}, but must be from 0 to {}"
PAGE_OUT_OF_RANGE = "block_table[{}, {}] is {}, but there are {} pages"
ALIGNMENTS_DIFFER = (
    'causal=True is ambiguous for sequence {}, which has {} queries and {} keys; say "top_left" or "bottom_right"'
)


def pattern_of(causal: str, window: Sequence[Any], grid: Sequence[Any]) -> Pattern:
    """`causal` is "none", "top_left", "bottom_right" or "either". `grid` has five numbers for each axis."""
    axes = [Neighborhood._make((*grid[n : n + 4], bool(grid[n + 4]))) for n in range(0, len(grid), 5)] if grid else ()
    return Pattern(window[0], window[1] if causal == "none" else 0, causal != "top_left", tuple(axes))


def without_maxima(call: AtenCall, device: torch.device) -> AtenCall:
    """The longest lengths are on the CPU, where a kernel on a GPU could not read them. Ours do not need them."""
    if device.type == "cpu" or call.operator not in (ATTENTION, ATTENTION_BACKWARD) or call.arguments[-1] != "triton":
        return call
    return call._replace(arguments=(*call.arguments[:_MAXIMA], None, *call.arguments[_MAXIMA + 1 :]))
