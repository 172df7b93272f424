"""Checks offsets, lengths and pages before the attention kernel runs. `attn/checks.py` does so for eager code."""

from __future__ import annotations

import torch

from lampwork.ir.builder import Array, Operand
from lampwork.ir.sizes import Size
from lampwork.lowering import attention_operators as faults


def check_indices(
    query: Array,
    key: Array,
    maxima: Array | None,
    either_alignment: bool,
    query_offsets: Array | None = None,
    key_offsets: Array | None = None,
    block_table: Array | None = None,
    key_lengths: Array | None = None,
) -> None:
    """The query and key are (batch, token, head, dim), and the indices are int64."""
    b, room = query.builder, key.shape[1] * (1 if block_table is None else block_table.shape[1])
    queries, keys = b.cast(query.shape[1], torch.int64), key_lengths
    if query_offsets is not None:
        queries = _lengths("query", query_offsets, query.shape[1], maxima and _element(maxima, 0))
        keys = keys if key_offsets is None else _lengths("key", key_offsets, room, maxima and _element(maxima, 1))
    assert keys is not None
    number = b.iota(keys.shape, lambda n: n)
    if key_lengths is not None:
        b.check((keys >= 0) & (keys <= room), ValueError, faults.LENGTH_OUT_OF_RANGE, number, keys, room)
    if block_table is not None:
        row, place = b.iota(block_table.shape, lambda row, _: row), b.iota(block_table.shape, lambda _, place: place)
        is_unused = place * key.shape[1] >= b.reshape(keys, (keys.shape[0], 1))
        is_page = (block_table >= 0) & (block_table < key.shape[0])
        b.check(is_unused | is_page, ValueError, faults.PAGE_OUT_OF_RANGE, row, place, block_table, key.shape[0])
    if either_alignment:
        agree = keys.eq(queries) | keys.eq(0) | queries.eq(0)
        b.check(agree, ValueError, faults.ALIGNMENTS_DIFFER, number, queries, keys)


def _element(x: Array, place: Size) -> Array:
    return x.builder.view(x, (), lambda: (place,))


def _lengths(side: str, offsets: Array, tokens: Size, maximum: Array | None) -> Array:
    b, sequences = offsets.builder, offsets.shape[0] - 1

    def check(condition: Array, message: str, *details: Operand) -> None:
        b.check(condition, ValueError, message.format(side=side), *details)

    starts, ends = b.narrow(offsets, 0, 0, sequences), b.narrow(offsets, 0, 1, sequences)
    first, last, number = _element(offsets, 0), _element(offsets, sequences), b.iota((sequences,), lambda n: n)
    check(first.eq(0), faults.OFFSETS_START, first)
    check(starts <= ends, faults.OFFSETS_FALL, number, starts, ends)
    check(last <= tokens, faults.OFFSETS_OVERRUN, last, tokens)
    if maximum is not None:
        check(ends - starts <= maximum, faults.MAXIMUM_TOO_SMALL, maximum, number, ends - starts)
    return ends - starts
