"""The two operators on a generator's pages of keys and values. `ir/pages.py` says what they compute."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lampwork.ir import nodes, pages
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder
from lampwork.ir.pages import PAGE, Sight
from lampwork.ir.sizes import maximum
from lampwork.lowering.attention_operators import LENGTH_OUT_OF_RANGE, PAGE_OUT_OF_RANGE
from lampwork.lowering.memory import WriteTarget
from lampwork.lowering.table import Declined, lowers, updates
from lampwork.support.pytorch.aten import Operator

LIBRARY = torch.library.Library("lampwork", "FRAGMENT")
LIBRARY.define("store_pages(Tensor(a!) pool, Tensor key, Tensor value, Tensor places) -> ()")
LIBRARY.define(
    "attend_to_pages(Tensor query, Tensor pool, Tensor ends, Tensor lengths, Tensor table, Tensor? sinks, "
    "int value_dim, float scale, float softcap, bool is_causal, int window) -> Tensor"
)
STORE_PAGES: Operator = torch.ops.lampwork.store_pages.default
ATTEND_TO_PAGES: Operator = torch.ops.lampwork.attend_to_pages.default


def _attention(*given: Any) -> Tensor:
    query, pool, ends, lengths, table, sinks, value_dim, *sight = given
    return pages.attend(query, pool, ends, lengths, table, sinks, value_dim, Sight(*sight))


def _fake_attention(query: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], rest[5])


LIBRARY.impl(STORE_PAGES, pages.store, "CPU")
LIBRARY.impl(ATTEND_TO_PAGES, _attention, "CPU")
LIBRARY.impl(STORE_PAGES, lambda *_: None, "Meta")
LIBRARY.impl(ATTEND_TO_PAGES, _fake_attention, "Meta")


def _require_records(pool: Array | Ref, dim: Any, value_dim: Any) -> None:
    if pool.shape[2] != pages.record_length(dim, value_dim, pool.dtype) or max(dim, value_dim) > pages.LARGEST_DIM:
        raise Declined


@updates("lampwork::store_pages")
def store_pages(b: Builder, pool: WriteTarget, key: Array, value: Array, places: Array) -> None:
    _require_records(pool.ref, key.shape[2], value.shape[2])
    if (old := pool.memory.root(pool.ref)).shape != (pool.shape[0] * pool.shape[1] * pool.shape[2],):
        raise Declined  # the kernel takes the whole of an argument
    room = pool.shape[0] * PAGE
    b.check((places >= 0) & (places < room), ValueError, "a token's place is {}, but the pages hold {}", places, room)
    (new,) = b.append(nodes.StorePages(), [old, key, value, places], Array(old.dtype, old.shape, old.pinned))
    pool.memory.replace_root(pool.ref, new)


@lowers("lampwork::attend_to_pages")
def attend_to_pages(
    b: Builder, out: Ref, query: Array, pool: Array, ends: Array, lengths: Array, table: Array, *rest: Any
) -> Array:
    sinks, value_dim, *sight = rest
    _require_records(pool, query.shape[2], value_dim)
    number, tokens, room = b.iota(ends.shape, lambda n: n), query.shape[0], table.shape[1] * PAGE
    starts = number.eq(0).select(0, b.view(ends, ends.shape, lambda n: (maximum(n - 1, 0),)))
    is_whole = (starts <= ends) & (ends <= tokens) & ((number < ends.shape[0] - 1) | ends.eq(tokens))
    b.check(is_whole, ValueError, "the sequences must end in order, and the last at {}", tokens)
    least = ends - starts if Sight(*sight).is_causal else 1
    b.check((lengths >= least) & (lengths <= room), ValueError, LENGTH_OUT_OF_RANGE, number, lengths, room)
    row, place = b.iota(table.shape, lambda row, _: row), b.iota(table.shape, lambda _, place: place)
    b.check((table >= 0) & (table < pool.shape[0]), ValueError, PAGE_OUT_OF_RANGE, row, place, table, pool.shape[0])
    operands = [query, pool, ends, lengths, table, *([] if sinks is None else [sinks.to(torch.float32)])]
    return b.emit(nodes.PagedAttention(Sight(*sight)), operands, torch.float32, out.shape)
