"""Mends the strides of fake results, where torch's fake kernel and its real one disagree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm, is_contiguous_or_false

from lampwork.compat.aten import Operator

_aten = torch.ops.aten
_ALSO_ITERATED = (_aten.floor_divide,)
_NOT_ITERATED = (_aten.clone, _aten.masked_fill)


def as_eager_lays_out(operator: Operator, arguments: Sequence[Any], result: Any) -> Any:
    """An elementwise result follows the order in memory of its operands, the first having most say."""
    packet = operator.overloadpacket
    is_iterated = (torch.Tag.pointwise in operator.tags or packet in _ALSO_ITERATED) and packet not in _NOT_ITERATED
    if not is_iterated or operator._schema.is_mutable or not isinstance(result, Tensor) or result.dim() < 2:
        return result
    operands = [argument for argument in arguments if isinstance(argument, Tensor)]
    if all(map(is_contiguous_or_false, operands)) or any(operand is result for operand in operands):
        return result
    order, _ = compute_elementwise_output_logical_to_physical_perm(*(one.expand(result.shape) for one in operands))
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)
