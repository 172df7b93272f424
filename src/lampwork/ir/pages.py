"""What a page of keys and values holds, and what the two kernels on pages compute, in plain torch.

A pool is `[pages, heads, record]`. A record has one head of `PAGE` tokens: their values `[PAGE, value_dim]`, then their
keys `[dim, PAGE]`. In int8 it ends with a float32 scale for each value, and then one for each key.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

PAGE = 16
LARGEST_DIM = 1024
POOL_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_SCALE_BYTES = 2 * PAGE * 4


class Sight(NamedTuple):
    """How the queries of a sequence, which are its last tokens if it is causal, weigh its keys."""

    scale: float
    softcap: float
    """0 for none."""
    is_causal: bool
    window: int
    """How many keys a query sees, its own included, or 0 for all."""


def record_length(dim: int, value_dim: int, dtype: torch.dtype) -> int:
    return PAGE * (dim + value_dim) + _SCALE_BYTES * (dtype == torch.int8)


def _parts(pool: Tensor, dim: int, value_dim: int) -> list[tuple[Tensor, Tensor | None]]:
    """The keys and then the values, each as `[pages, PAGE, heads, dim]` with its scales."""
    values, keys, scales = pool.split([PAGE * value_dim, PAGE * dim, pool.shape[2] - PAGE * (dim + value_dim)], 2)
    keys, values = keys.unflatten(2, (dim, PAGE)).permute(0, 3, 1, 2), values.unflatten(2, (PAGE, -1)).transpose(1, 2)
    if pool.dtype != torch.int8:
        return [(keys, None), (values, None)]
    of_values, of_keys = scales.view(torch.float32).transpose(1, 2)[..., None].chunk(2, 1)
    return [(keys, of_keys), (values, of_values)]


def store(pool: Tensor, key: Tensor, value: Tensor, places: Tensor) -> None:
    """Keys and values are `[tokens, heads, dim]`. A place is a page's number times `PAGE`, and a place in it."""
    at = places // PAGE, places % PAGE
    for new, (stored, scales) in zip((key, value), _parts(pool, key.shape[2], value.shape[2]), strict=True):
        if scales is not None:
            scales[at] = step = new.float().abs().amax(-1, keepdim=True) / 127
            new = (new / step).nan_to_num(0).round()
        stored[at] = new.to(pool.dtype)


def attend(
    query: Tensor,
    pool: Tensor,
    ends: Tensor,
    lengths: Tensor,
    table: Tensor,
    sinks: Tensor | None,
    value_dim: int,
    sight: Sight,
) -> Tensor:
    """Sequence `n` has the queries up to `ends[n]`, and `lengths[n]` keys in the pages `table[n]`."""
    outputs, group = [], query.shape[1] // pool.shape[1]
    for (first, end), length, pages in zip(
        itertools.pairwise([0, *ends.tolist()]), lengths.tolist(), table, strict=True
    ):
        used = pages[: -(-length // PAGE)]
        keys, values = (
            (stored[used].float() * (1 if scales is None else scales[used]))
            .flatten(0, 1)[:length]
            .repeat_interleave(group, 1)
            for stored, scales in _parts(pool, query.shape[2], value_dim)
        )
        scores = torch.einsum("qhd,khd->hqk", query[first:end].float() * sight.scale, keys)
        if sight.softcap:
            scores = (scores / sight.softcap).tanh() * sight.softcap
        if sight.is_causal:
            behind = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
            scores = scores.masked_fill((behind < 0) | (behind >= (sight.window or length)), -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, end - first, 1)], 2)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :length], values))
    return torch.cat(outputs).to(query.dtype).contiguous()
