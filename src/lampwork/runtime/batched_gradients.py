"""Runs a backward program on gradients that a `vmap` has batched, one row of the batch at a time.

Torch has two kinds of `vmap`. Both can loop over an operator from one tensor to one, so the gradients pass as one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("lampwork", "FRAGMENT")
_LIBRARY.define("for_each_row(Tensor row) -> Tensor")
_function: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("lampwork_row_function")


def _loop(_: Any, dimensions: Sequence[int], rows: Tensor) -> tuple[Tensor, int]:
    return torch.stack(list(map(torch.ops.lampwork.for_each_row, rows.unbind(dimensions[0])))), 0


_LIBRARY.impl("for_each_row", lambda row: _function.get()(row), "CompositeImplicitAutograd")
torch.library.register_vmap("lampwork::for_each_row", _loop, lib=_LIBRARY)


def for_each_row(backward: Callable[..., Sequence[Tensor | None]], grads: Sequence[Tensor]) -> list[Tensor | None]:
    examples: list[Tensor | None] = []

    def run(row: Tensor) -> Tensor:
        examples[:] = backward(*_split(row, grads))
        return _join([row[:0], *(one for one in examples if one is not None)])

    token = _function.set(run)
    try:
        joined = torch.ops.lampwork.for_each_row(_join(grads))
    finally:
        _function.reset(token)
    results = iter(_split(joined, [one for one in examples if one is not None]))
    return [None if one is None else next(results) for one in examples]


def _join(tensors: Sequence[Tensor]) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (one.dtype for one in tensors))
    return torch.cat([one.reshape(-1).to(dtype) for one in tensors])


def _split(joined: Tensor, examples: Sequence[Tensor]) -> list[Tensor]:
    parts = joined.split([one.numel() for one in examples]) if examples else ()
    real = (
        part if one.is_complex() or not part.is_complex() else part.real
        for part, one in zip(parts, examples, strict=True)
    )
    return [part.reshape(one.shape).to(one.dtype) for part, one in zip(real, examples, strict=True)]
