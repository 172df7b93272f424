"""Mends the places where torch traces something other than what it runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm, is_contiguous_or_false

from lampwork.compat.aten import Operator, find

_aten = torch.ops.aten
_ALSO_ITERATED = (_aten.floor_divide,)
_NOT_ITERATED = (_aten.clone, _aten.masked_fill)
_RESIZES = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
}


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


@contextlib.contextmanager
def eager_composites() -> Iterator[None]:
    """With symbolic sizes torch would spell a resize as indexing, and wrongly where one side keeps its length."""
    kept = {}
    for name, rank in _RESIZES.items():
        plain, by_scales = find(name), find(f"{name}.vec")
        for operator in (plain, by_scales):
            kept[operator] = dict(operator.py_kernels)
            for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
                operator.py_kernels.pop(key, None)
            operator._dispatch_cache.clear()
        by_scales.py_kernels[DispatchKey.CompositeImplicitAutograd] = functools.partial(_resize, plain, rank)
    try:
        yield
    finally:
        for operator, kernels in kept.items():
            operator.py_kernels.update(kernels)
            operator._dispatch_cache.clear()


def _resize(plain: Operator, rank: int, image: Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    *flags, scales = options
    return plain(image, upsample_compute_output_size(image.shape, size, scales), *flags, *(scales or [None] * rank))
