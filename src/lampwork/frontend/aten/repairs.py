"""Mends the places where torch traces something other than what it runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, _prims_common
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import (
    compute_elementwise_output_logical_to_physical_perm,
    is_contiguous_or_false,
    suggest_memory_format,
)
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lampwork.frontend.aten import recurrent
from lampwork.support.pytorch.aten import Operator, find
from lampwork.support.pytorch.patches import patched, patched_entry

_aten = torch.ops.aten
_ALSO_ITERATED = (_aten.floor_divide,)
_NOT_ITERATED = (_aten.clone, _aten.masked_fill)
_CONTIGUOUS = (
    _aten.upsample_nearest1d,
    _aten._upsample_nearest_exact1d,
    _aten.upsample_linear1d,
    _aten.nll_loss2d_forward,
    _aten.mvlgamma,
    _aten.log_sigmoid_forward,
)
_CONTIGUOUS_OR_CHANNELS_LAST = (
    *(_aten.native_batch_norm, _aten._native_batch_norm_legit, _aten._native_batch_norm_legit_functional),
    *(_aten._native_batch_norm_legit_no_training, _aten._batch_norm_with_update, _aten.max_unpool2d),
    *(_aten.channel_shuffle, _aten.roll, _aten.native_group_norm, _aten.reflection_pad2d, _aten.replication_pad2d),
)
_RESIZES = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
}
_composites_are_eager = ContextVar("lampwork_composites_are_eager", default=False)


def has_unfaithful_fake(operator: Operator, arguments: Sequence[Any]) -> bool:
    is_along_a_dimension = operator is _aten.unique_consecutive.default and arguments[3] is not None
    return is_along_a_dimension or operator is _aten.unique_dim.default


def repaired_fake(operator: Operator, arguments: Sequence[Any]) -> Any:
    """Torch's fake kernels unroll recurrent layers, and resize by no symbolic size in a gradient or beside a zero."""
    name, _, overload = operator.__name__.partition(".")
    if name in recurrent.NAMES:
        return recurrent.fake_results(name, *arguments)
    if name in _RESIZES and overload in ("default", "vec") and statically_known_true(arguments[0].numel() == 0):
        image, size = arguments[:2]
        size = upsample_compute_output_size(image.shape, size, arguments[-1]) if overload == "vec" else size
        return image.new_empty((*image.shape[:2], *size))
    if name.endswith("_backward") and name.removesuffix("_backward") in _RESIZES and overload == "default":
        grad, _, shape = arguments[:3]
        return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))
    return NotImplemented


def as_eager_lays_out(operator: Operator, arguments: Sequence[Any], result: Any) -> Any:
    packet = operator.overloadpacket
    if packet in _CONTIGUOUS or packet in _CONTIGUOUS_OR_CHANNELS_LAST:
        first, *others = result if isinstance(result, tuple) else (result,)
        is_flattened = packet is _aten.roll and not any(arguments[2:])
        layout = (
            torch.contiguous_format if packet in _CONTIGUOUS or is_flattened else suggest_memory_format(arguments[0])
        )
        first = torch.empty_like(first, memory_format=layout)
        return (first, *others) if isinstance(result, tuple) else first

    # An elementwise result follows the order in memory of its operands, the first having most say.
    is_iterated = (torch.Tag.pointwise in operator.tags or packet in _ALSO_ITERATED) and packet not in _NOT_ITERATED
    if not is_iterated or operator._schema.is_mutable or not isinstance(result, Tensor) or result.dim() < 2:
        return result
    operands = [argument for argument in arguments if isinstance(argument, Tensor)]
    if all(map(is_contiguous_or_false, operands)) or any(operand is result for operand in operands):
        return result
    order, _ = compute_elementwise_output_logical_to_physical_perm(
        *(_typical(one.expand(result.shape)) for one in operands)
    )
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)


def _typical(tensor: Tensor) -> Tensor:
    """The tensor with numbers in place of its symbols, since torch assumes an order for strides it cannot compare."""
    return torch.empty_strided(*_typical_layout(tensor.shape, tensor.stride()))


def _typical_layout(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[list[int], list[int]]:
    def number(size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        hints = size.node.shape_env.backed_var_to_val
        return int(size.node.expr.xreplace({s: max(hints.get(s, 0), 2) for s in size.node.expr.free_symbols}))

    sizes = [max(number(size), 2) if isinstance(size, torch.SymInt) else size for size in shape]
    return sizes, [max(number(stride), 0) for stride in strides]


def typical_memory_formats() -> contextlib.AbstractContextManager[Any]:
    """Torch takes no tensor for channels last whose sizes might be zero, as those of a slice might."""
    is_channels_last = _prims_common.are_strides_like_channels_last_or_false
    return patched(
        _prims_common,
        are_strides_like_channels_last_or_false=lambda *layout: is_channels_last(*_typical_layout(*layout)),
    )


@contextlib.contextmanager
def eager_composites() -> Iterator[None]:
    """Puts aside the Python kernels that torch has for symbolic sizes, where they do not do what eager does.

    They spell a resize as indexing, wrongly where one side keeps its length, and an idle dropout as a copy.
    """
    if _composites_are_eager.get():  # for a branch, inside the walk of its graph
        yield
        return
    keys = autograd, composite = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    changes: list[tuple[Operator, DispatchKey, Any]] = [(_aten.dropout.default, key, None) for key in keys]
    for name, rank in _RESIZES.items():
        plain, by_scales = find(name), find(f"{name}.vec")
        changes += [(plain, key, None) for key in keys if key in plain.py_kernels]
        changes += [(by_scales, autograd, None), (by_scales, composite, functools.partial(_resize, plain, rank))]
    with contextlib.ExitStack() as stack:
        stack.callback(_composites_are_eager.reset, _composites_are_eager.set(True))
        for operator, key, kernel in changes:
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(patched_entry(operator.py_kernels, key, kernel))
            operator._dispatch_cache.clear()
        yield


def _resize(plain: Operator, rank: int, image: Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    *flags, scales = options
    return plain(image, upsample_compute_output_size(image.shape, size, scales), *flags, *(scales or [None] * rank))


def true_bounds() -> contextlib.AbstractContextManager[Any]:
    """Torch bounds the length of `masked_select` by its input's, forgetting that the mask may broadcast that."""
    select = op_implementations_dict[_aten.masked_select.default]

    def select_broadcast(fake_mode: Any, operator: Operator, x: Tensor, mask: Tensor) -> Any:
        return select(fake_mode, operator, *torch.broadcast_tensors(x, mask))

    return patched_entry(op_implementations_dict, _aten.masked_select.default, select_broadcast)
