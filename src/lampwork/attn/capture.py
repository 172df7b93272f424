"""Attention inside a CUDA graph, where the host cannot read offsets, lengths or pages, and each replay has new ones."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.attn.backends.base import AttentionBackend, by_recomputing
from lampwork.attn.problem import Problem
from lampwork.ir.attention import UNLIMITED


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def clamped(problem: Problem) -> Problem:
    """The same problem, with every index clamped to lie within the tensors. Valid indices are unchanged.

    The maxima are dropped, since a replay could not read them again. The numbers of tokens are the bounds instead.
    """
    query_offsets, key_offsets, block_table, key_lengths = problem.sequences
    pages = len(problem.key)
    room = problem.keys if pages else 0
    return problem._replace(
        query_offsets=None if query_offsets is None else _rising(query_offsets, problem.query.shape[1]),
        key_offsets=None if key_offsets is None else _rising(key_offsets, room),
        block_table=None if block_table is None else block_table.clamp(0, max(pages - 1, 0)),
        key_lengths=None if key_lengths is None else key_lengths.clamp(0, room),
        maxima=None,
    )


def _rising(offsets: Tensor, tokens: int) -> Tensor:
    return F.pad(offsets[1:], (1, 0)).clamp(0, tokens).cummax(0).values


def capturable(backend: AttentionBackend) -> AttentionBackend:
    """The GPU libraries read indices on the device. Plain torch would slice by them, so it gets a padded batch."""
    if not backend.is_plain_torch:
        return backend
    forward = functools.partial(_as_padded_batch, backend.forward)
    return dataclasses.replace(backend, forward=forward, backward=by_recomputing(forward))


def _as_padded_batch(forward: Callable[[Problem], tuple[Tensor, Tensor]], problem: Problem) -> tuple[Tensor, Tensor]:
    """Each sequence becomes a row that has room for the longest there could be, with a mask for what it sees."""
    query, key, value, mask, query_offsets, key_offsets, block_table, key_lengths = problem[:8]
    if 0 in (*query.shape[:2], *key.shape[:2], problem.keys) or (query_offsets is not None and len(query_offsets) == 1):
        key, value = (x.flatten(0, 1)[None, :0].expand(len(query), -1, -1, -1) for x in (key, value))
        return forward(Problem(query, key, value, None if mask is None else mask[..., :0]))

    queries, keys = (torch.arange(size, device=query.device) for size in (query.shape[1], problem.keys))
    if key_offsets is not None:
        key_lengths, key_places = key_offsets.diff(), _places(key_offsets, keys)
        key, value = key[0, key_places], value[0, key_places]
    elif block_table is not None:
        key, value = (x[block_table].flatten(1, 2) for x in (key, value))
    assert key_lengths is not None
    key, value = _zeroed_past(key_lengths, key), _zeroed_past(key_lengths, value)

    surplus = key_lengths - len(queries)
    if query_offsets is not None:
        query_lengths, query_places = query_offsets.diff(), _places(query_offsets, queries)
        query, surplus = _zeroed_past(query_lengths, query[0, query_places]), key_lengths - query_lengths
        if mask is not None:
            columns = keys if key_offsets is None else key_places[:, None]
            mask = mask.expand(problem.scores_shape)[0, :, query_places[..., None], columns].transpose(0, 1)

    seen = _within_reach(problem, queries, keys, surplus) & (keys < key_lengths[:, None, None, None])
    if mask is None or mask.dtype == torch.bool:
        mask = seen if mask is None else mask & seen
    else:
        mask = torch.where(seen, mask, -math.inf)
    output, lse = forward(Problem(query, key, value, mask, scale=problem.scale, softcap=problem.softcap))
    return (output, lse) if query_offsets is None else _packed(output, lse, query_offsets, queries)


def _places(offsets: Tensor, tokens: Tensor) -> Tensor:
    """The positions of each sequence's tokens. Those past its end belong to the sequences after it."""
    return (offsets[:-1, None] + tokens).clamp(max=len(tokens) - 1)


def _zeroed_past(lengths: Tensor, rows: Tensor) -> Tensor:
    """A mask would not be enough: what lies there may be NaN, and zero times that is NaN."""
    is_past = torch.arange(rows.shape[1], device=rows.device) >= lengths[:, None]
    return rows.masked_fill(is_past[..., None, None], 0)


def _within_reach(problem: Problem, queries: Tensor, keys: Tensor, surplus: Tensor) -> Tensor:
    """The causal mask and the window, for sequences that have `surplus` more keys than queries."""
    left, right, from_end, _ = problem.pattern
    distance = keys - queries[:, None] - (surplus[:, None, None, None] if from_end else 0)
    everything = len(queries) + len(keys)
    left, right = (everything if reach == UNLIMITED else reach for reach in (left, right))
    return (distance >= -left) & (distance <= right)  # type: ignore[operator]


def _packed(output: Tensor, lse: Tensor, offsets: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    sequence = torch.searchsorted(offsets[1:].long().contiguous(), tokens, right=True)
    is_padding = (sequence == len(output))[:, None]
    row, place = sequence.clamp(max=len(output) - 1), tokens - offsets[sequence]
    output, lse = output[row, place], lse[row, place]
    return output.masked_fill(is_padding[..., None], 0)[None], lse.masked_fill(is_padding, -math.inf)[None]
