"""Refuses a bad call: by shapes and types when it is traced, and by its indices when it runs."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from lampwork.attn.problem import Problem
from lampwork.attn.varlen import require_integers
from lampwork.lowering import attention_operators as faults


def check_operands(query: Tensor, key: Tensor, value: Tensor, rank: int, axes: str) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        if tensor.dim() != rank:
            raise ValueError(f"{name} must be {axes}, but its shape is {tuple(tensor.shape)}")
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        raise ValueError(f"query, key and value need one floating dtype, not {query.dtype}, {key.dtype}, {value.dtype}")
    if not query.device == key.device == value.device:
        raise ValueError(
            f"query, key and value must be on one device, not {query.device}, {key.device}, {value.device}"
        )
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"key {tuple(key.shape)} and value {tuple(value.shape)} may differ only in their last dim")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"the query's dim is {query.shape[-1]}, but the key's is {key.shape[-1]}")
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(f"the query's {query.shape[-2]} heads are no multiple of the key's {key.shape[-2]}")


def check_shapes(problem: Problem) -> None:
    query, key, _, mask, offsets, key_offsets, block_table, key_lengths = problem[:8]
    if block_table is None and query.shape[0] != key.shape[0]:
        raise ValueError(f"the query's batch is {query.shape[0]}, but the key's is {key.shape[0]}")
    if offsets is not None and query.shape[0] != 1:
        raise ValueError(f"packed sequences have a batch of 1, not {query.shape[0]}")
    if block_table is not None and key_lengths is None:
        raise ValueError("block_table needs key_lengths, to say how much of the pages is in use")
    if key_offsets is not None and key_lengths is not None:
        raise ValueError("key_lengths goes with varlen only if the keys are paged; otherwise key_offsets gives them")

    sequences = query.shape[0] if offsets is None else offsets.shape[0] - 1
    for name, tensor, rank in (("block_table", block_table, 2), ("key_lengths", key_lengths, 1)):
        if tensor is not None and require_integers(name, tensor, rank).shape[0] != sequences:
            raise ValueError(f"there are {sequences} sequences, but {name} has shape {tuple(tensor.shape)}")
    for name, tensor in zip(Problem._fields[3:8], problem[3:8], strict=True):
        if tensor is not None and tensor.device != query.device:
            raise ValueError(f"the query is on {query.device}, but {name} is on {tensor.device}")

    if mask is not None:
        if not (mask.dtype == torch.bool or mask.is_floating_point()):
            raise ValueError(f"mask must be boolean or floating, not {mask.dtype}")
        scores = problem.scores_shape
        if mask.dim() != 4 or not all(
            size == full or size == 1 for size, full in zip(mask.shape, scores, strict=False)
        ):
            raise ValueError(f"mask {tuple(mask.shape)} does not broadcast to [batch, heads, queries, keys], {scores}")


def check_indices(problem: Problem) -> None:
    """`lowering/attention_checks.py` is the same for compiled code."""
    queries = [problem.query.shape[1]] * len(problem.query)
    keys: list[int] = []
    if problem.query_offsets is not None:
        assert problem.maxima is not None
        max_query, max_key = problem.maxima.tolist()
        queries = _lengths("query", problem.query_offsets.tolist(), problem.query.shape[1], max_query)
        if problem.key_offsets is not None:
            keys = _lengths("key", problem.key_offsets.tolist(), problem.keys, max_key)
    if problem.key_lengths is not None:
        keys, room = problem.key_lengths.tolist(), problem.keys
        for number, length in enumerate(keys):
            if not 0 <= length <= room:
                raise ValueError(faults.LENGTH_OUT_OF_RANGE.format(number, length, room))
    if problem.block_table is not None:
        _check_pages(problem.block_table, keys, *problem.key.shape[:2])
    if problem.causal == "either":
        for number, lengths in enumerate(zip(queries, keys, strict=True)):
            if lengths[0] != lengths[1] and min(lengths):
                raise ValueError(faults.ALIGNMENTS_DIFFER.format(number, *lengths))


def _lengths(side: str, offsets: list[int], tokens: int, maximum: int) -> list[int]:
    def fault(message: str, *numbers: int) -> ValueError:
        return ValueError(message.format(side=side).format(*numbers))

    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    if offsets[0] != 0:
        raise fault(faults.OFFSETS_START, offsets[0])
    if min(lengths, default=0) < 0:
        number = next(number for number, length in enumerate(lengths) if length < 0)
        raise fault(faults.OFFSETS_FALL, number, *offsets[number : number + 2])
    if offsets[-1] > tokens:
        raise fault(faults.OFFSETS_OVERRUN, offsets[-1], tokens)
    if lengths and max(lengths) > maximum:
        number = next(number for number, length in enumerate(lengths) if length > maximum)
        raise fault(faults.MAXIMUM_TOO_SMALL, maximum, number, lengths[number])
    return lengths


def _check_pages(block_table: Tensor, lengths: list[int], pages: int, page_size: int) -> None:
    """Entries past a sequence's length are never read, and may hold anything."""
    for number, (row, length) in enumerate(zip(block_table.tolist(), lengths, strict=True)):
        used = row[: -(-length // page_size)] if length else []
        if used and (min(used) < 0 or max(used) >= pages):
            place = next(place for place, page in enumerate(used) if not 0 <= page < pages)
            raise ValueError(faults.PAGE_OUT_OF_RANGE.format(number, place, used[place], pages))
