"""Operators that are best said in other operators: writes through a view, and some that torch spells out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.lowering.table import decomposes
from lampwork.support.pytorch import aten

_aten = torch.ops.aten

# ---- views, copied and written through


def _copy_of(view: aten.Operator, *arguments: Any, **keywords: Any) -> Any:
    return view(*arguments, **keywords)


for _view in (
    *("as_strided", "diagonal", "expand", "permute", "select.int", "slice.Tensor", "split.Tensor", "split_with_sizes"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "t", "transpose.int", "unbind.int", "unfold", "unsqueeze", "narrow"),
):
    decomposes("{}_copy{}{}".format(*_view.partition(".")))(functools.partial(_copy_of, aten.find(_view)))
decomposes("view_copy")(torch.reshape)


def _through(view: Callable[..., Tensor], base: Tensor, source: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    view(base, *arguments, **keywords).copy_(source)
    return base


def _scatter_and_gradient(name: str, view: aten.Operator) -> None:
    @decomposes(f"{name}_scatter")
    def scatter(base: Tensor, source: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return _through(view, base.clone(), source, *arguments, **keywords)

    @decomposes(f"{name}_backward")
    def gradient(grad: Tensor, shape: Sequence[int], *arguments: Any) -> Tensor:
        return _through(view, grad.new_zeros(shape), grad, *arguments)


_scatter_and_gradient("slice", _aten.slice.Tensor)
_scatter_and_gradient("select", _aten.select.int)
_scatter_and_gradient("diagonal", _aten.diagonal.default)


@decomposes("as_strided_scatter")
def strided_scatter(base: Tensor, source: Tensor, *arguments: Any, **keywords: Any) -> Any:
    if base.storage_offset() != 0 or not base.is_contiguous():
        return NotImplemented  # the strides then address memory that the tensor does not cover
    return _through(_aten.as_strided.default, base.clone(), source, *arguments, **keywords)


@decomposes("diag_embed")
def embed_diagonal(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    shape = list(x.shape[:-1])
    for dimension in sorted((first % (x.dim() + 1), second % (x.dim() + 1))):
        shape.insert(dimension, x.shape[-1] + abs(offset))
    return _through(torch.diagonal, x.new_zeros(shape), x, offset, first, second)


decomposes("trace")(lambda x: x.diagonal().sum())
decomposes("rot90")(aten.torch_decomposition(_aten.rot90.default))


@decomposes("native_dropout")
def dropout(x: Tensor, probability: float, training: bool | None) -> Any:
    """The draw is torch's, as it must be to equal eager's. On a GPU that is this operator's own."""
    if x.is_cuda and training is not False:
        return NotImplemented
    if training is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = 1 - probability
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return x * mask * (1 / kept if kept else 0), mask


# Each of these has been compared with eager, errors and strides included. Not all of torch's are faithful.
for _name in (
    *("grid_sampler_2d", "affine_grid_generator", "glu_backward", "logit_backward", "_prelu_kernel_backward"),
    *("linalg_cross", "renorm", "dist", "_euclidean_dist", "special_ndtr"),
    *("cudnn_batch_norm", "cudnn_batch_norm_backward", "_fused_rms_norm_backward"),
):
    decomposes(_name)(aten.torch_decomposition(aten.find(_name)))
