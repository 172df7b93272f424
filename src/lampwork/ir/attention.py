"""What attention means: which keys a query sees, and the formula. Tensors are `[batch, tokens, heads, dim]`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.ir.sizes import Size

UNLIMITED = -1


class Neighborhood(NamedTuple):
    """One axis of a grid of tokens."""

    size: Size
    window: Size
    stride: Size
    dilation: Size
    causal: bool


class Pattern(NamedTuple):
    """The keys that a query sees: some to the left and right of its own place, or its neighbours on a grid."""

    left: Size = UNLIMITED
    right: Size = UNLIMITED
    from_end: bool = False
    """Whether the last query lines up with the last key, rather than the first with the first."""
    grid: tuple[Neighborhood, ...] = ()


class Sequences(NamedTuple):
    """Where each sequence lies, if the batch does not simply have one in each row."""

    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    block_table: Tensor | None = None
    key_lengths: Tensor | None = None


Dense: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""Attention over sequences of one length: takes query, key, value and mask, and gives output and log-sum-exp."""


def visible(pattern: Pattern, queries: int, keys: int, device: torch.device) -> Tensor | None:
    """A boolean `[queries, keys]`, or None if every query sees every key."""
    if pattern.grid:
        seen = torch.ones(1, 1, dtype=torch.bool, device=device)
        for axis in pattern.grid:
            seen = (seen[:, None, :, None] & _neighbors(axis, device)[None, :, None, :]).flatten(2).flatten(0, 1)
        return seen
    if pattern.left == UNLIMITED and pattern.right == UNLIMITED:
        return None
    place = torch.arange(queries, device=device)[:, None] + (keys - queries if pattern.from_end else 0)
    distance = torch.arange(keys, device=device) - place
    left, right = (queries + keys if reach == UNLIMITED else reach for reach in (pattern.left, pattern.right))
    return (distance >= -left) & (distance <= right)  # type: ignore[operator]


def _neighbors(axis: Neighborhood, device: torch.device) -> Tensor:
    size, window, stride, dilation = (int(number) for number in axis[:4])  # type: ignore[arg-type]
    tokens = torch.arange(size, device=device)
    phase, query, key = (tokens % dilation)[:, None], (tokens // dilation)[:, None], tokens // dilation
    length = (size - phase + dilation - 1) // dilation
    leader = torch.minimum(query // stride * stride + (stride - 1 if axis.causal else stride // 2), length - 1)
    if axis.causal:
        return (phase == phase.T) & (key <= query) & (leader - key < window)
    first = torch.minimum((leader - window // 2).clamp(min=0), length - window)
    return (phase == phase.T) & (first <= key) & (key < first + window)


def formula(pattern: Pattern, scale: float, softcap: float | None, fill: float | None = None) -> Dense:
    """A query that sees no key gets zeros, a log-sum-exp of -inf, and gradients of zero."""

    def dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        wide, group = torch.promote_types(query.dtype, torch.float32), query.shape[2] // key.shape[2]
        key, value = (x.to(wide).transpose(1, 2).repeat_interleave(group, 1) for x in (key, value))
        scores = query.to(wide).transpose(1, 2) @ key.mT * scale
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if mask is not None and fill is not None:
            scores = scores.where(mask, fill)
        elif mask is not None:
            scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).to(wide)
        if (seen := visible(pattern, scores.shape[2], scores.shape[3], scores.device)) is not None:
            scores = scores.masked_fill(~seen, -math.inf)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(blind, 0)
        output = (scores.softmax(-1) @ value).masked_fill(blind, 0)
        log_sum_exp = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
        return output.transpose(1, 2).to(query.dtype), log_sum_exp.transpose(1, 2)

    return dense


def by_sequence(
    dense: Dense, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """Cuts out each sequence for `dense`. A mask is `[batch, heads, queries, keys]`, with none of them broadcast."""
    query_offsets, key_offsets, block_table, key_lengths = sequences
    if query_offsets is None and key_lengths is None:
        return dense(query, key, value, mask)
    if query_offsets is None:
        spans = [(row, slice(None)) for row in range(len(query))]
    else:
        spans = [(0, slice(*ends)) for ends in itertools.pairwise(query_offsets.tolist())]
    if key_lengths is not None:
        key_spans = [slice(length) for length in key_lengths.tolist()]
    else:
        assert key_offsets is not None
        key_spans = [slice(*ends) for ends in itertools.pairwise(key_offsets.tolist())]

    def keys_of(x: Tensor, number: int, row: int, keys: slice) -> Tensor:
        if block_table is None:
            return x[row, keys][None]
        pages = block_table[number, : math.ceil(keys.stop / max(x.shape[1], 1))]
        return x[pages].flatten(0, 1)[keys][None]

    outputs, sums = [], []
    for number, ((row, queries), keys) in enumerate(zip(spans, key_spans, strict=True)):
        own_key, own_value = (keys_of(x, number, row, keys) for x in (key, value))
        own_mask = None if mask is None else mask[row, :, queries, keys][None]
        output, total = dense(query[row, queries][None], own_key, own_value, own_mask)
        outputs.append(output)
        sums.append(total)
    if not outputs:
        key, value = (x.flatten(0, 1)[None, :0].expand(len(query), -1, -1, -1) for x in (key, value))
        return dense(query, key, value, None)
    if query_offsets is None:
        return torch.cat(outputs), torch.cat(sums)
    padding = (0, 0, 0, query.shape[1] - int(query_offsets[-1]))
    return F.pad(torch.cat(outputs, 1), (0, 0, *padding)), F.pad(torch.cat(sums, 1), padding, value=-math.inf)
