"""Attention over a generator's pages, behind transformers' interfaces for attention and masks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface, bidirectional_mask_function
from transformers.modeling_utils import AttentionInterface

from lampwork.frontend.direct import untraced
from lampwork.generation.building.buffers import Buffers
from lampwork.generation.building.subject import Subject, Unservable, configure, unchanged
from lampwork.ir.pages import LARGEST_DIM, Sight
from lampwork.lowering.pages import ATTEND_TO_PAGES, STORE_PAGES

_NAME = "lampwork_pages"
_UNHEEDED = ("position_bias", "sinks", "indices", "block_indices")
_current: ContextVar[PagedAttention] = ContextVar("lampwork_paged_attention")


def by_token(x: Tensor) -> Tensor:
    """From `[batch, heads, tokens, dim]` to `[batch * tokens, heads, dim]`. One of those two is 1."""
    return x[0].transpose(0, 1) if isinstance(x.shape[0], int) and x.shape[0] == 1 else x.squeeze(2)


class PagedAttention:
    """The attention of one traced step. It keeps whatever keys reach it, in a pool for each call."""

    def __init__(self, subject: Subject, buffers: Buffers, inputs: Mapping[str, Tensor]) -> None:
        self._subject, self._buffers, self._inputs = subject, buffers, inputs
        self.calls = 0
        self.sources: dict[int, tuple[Tensor, Tensor]] = {}
        """By the id of a stand-in for a source's keys: that tensor, and the pool that has the real ones."""
        self._stored: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        AttentionMaskInterface.register(_NAME, lambda **request: _current.get().mask(**request))
        AttentionInterface.register(_NAME, lambda *args, **options: _current.get().attend(*args, **options))
        token = _current.set(self)
        try:
            with unchanged(self._subject.model):
                configure(self._subject.model, "attn", _NAME)
                yield
        finally:
            _current.reset(token)

    def mask(self, mask_function: Callable[..., Any], local_size: int | None = None, **request: Any) -> Tensor | None:
        """A token that says how far back a query sees. Whatever a model computes from it no longer says so."""
        if request.get("attention_mask") is not None:
            raise Unservable("it makes a mask for padding, which may hide some tokens")
        if mask_function is bidirectional_mask_function:
            return None
        window = local_size if local_size and local_size < self._subject.max_length else 0
        if request.get("use_vmap") or not _is_causal(mask_function, window, self._subject.max_length):
            raise Unservable("its mask is neither causal nor a sliding window")
        token = torch.zeros(1, 1, 1, 1)
        token.lampwork_window = window  # type: ignore[attr-defined]
        return token

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *_: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        if unheeded := next((name for name in _UNHEEDED if options.get(name) is not None), None):
            raise Unservable(f"its attention takes {unheeded}")
        if max(key.shape[3], value.shape[3]) > LARGEST_DIM:
            raise Unservable(f"its heads are longer than {LARGEST_DIM}")
        self.calls += 1
        if is_own := id(key) not in self.sources:
            pool, indices = self._store(key, value), (self._inputs["lengths"], self._inputs["table"])
        else:
            pool, indices = self.sources[id(key)][1], (self._inputs["source_lengths"], self._inputs["source_table"])
        window = getattr(attention_mask, "lampwork_window", None)
        if (window is None) if is_own else (attention_mask is not None):
            raise Unservable("its attention makes a mask of its own")
        scale, cap = options.get("scaling"), options.get("softcap") if self._subject.caps_scores else None
        sight = Sight(float(query.shape[3] ** -0.5 if scale is None else scale), float(cap or 0), is_own, window or 0)
        sinks = None if options.get("s_aux") is None else options["s_aux"].flatten()
        output = ATTEND_TO_PAGES(by_token(query), pool, self._inputs["ends"], *indices, sinks, value.shape[3], *sight)
        return output.unflatten(0, (query.shape[0], query.shape[2])), None

    def _store(self, key: Tensor, value: Tensor) -> Tensor:
        """Layers that share their keys share a pool."""
        if (identity := (id(key), id(value))) not in self._stored:
            new = by_token(key), by_token(value)
            pool = self._buffers.records(f"pages {len(self._stored)}", *new)
            STORE_PAGES(pool, *new, self._inputs["places"])
            self._stored[identity] = pool, key, value
        return self._stored[identity][0]


def _is_causal(mask_function: Callable[..., Any], window: int, length: int) -> bool:
    """Tries the places around which a window or a chunk would end."""
    corners = (0, window, 2 * window, length // 2, length - 1)
    places = sorted({min(max(at + near, 0), length - 1) for at, near in itertools.product(corners, range(-2, 3))})
    with untraced():
        queries, keys, first = torch.tensor(places)[:, None], torch.tensor(places), torch.zeros((), dtype=torch.int64)
        expected = (keys <= queries) & (queries - keys < (window or length))
        return torch.equal(mask_function(first, first, queries, keys).expand_as(expected), expected)
