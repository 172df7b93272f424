"""One call of attention, as the operator and the backends see it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lampwork.ir.attention import UNLIMITED, Pattern, Sequences
from lampwork.lowering.attention_operators import pattern_of


class Problem(NamedTuple):
    """The operator's arguments, in order. Tensors are `[batch, tokens, heads, dim]`, with a grid's tokens flattened."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    """It has four axes, and broadcasts to `[batch, heads, queries, keys]`."""
    query_offsets: Tensor | None = None
    """Queries past the last offset are padding, and see no key."""
    key_offsets: Tensor | None = None
    """None if the keys are paged."""
    block_table: Tensor | None = None
    key_lengths: Tensor | None = None
    maxima: Tensor | None = None
    """On the CPU: the most queries and the most keys that a packed sequence may have. None in a CUDA graph."""
    scale: float | None = None
    softcap: float | None = None
    causal: str = "none"
    """Or "top_left", "bottom_right", or "either" where the two must not differ."""
    window: Sequence[int] = (UNLIMITED, UNLIMITED)
    grid: Sequence[int] = ()
    backend: str = ""

    @property
    def pattern(self) -> Pattern:
        return pattern_of(self.causal, self.window, self.grid)

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.query_offsets, self.key_offsets, self.block_table, self.key_lengths)

    @property
    def is_ragged(self) -> bool:
        """Whether tensors say where its sequences lie."""
        return self.query_offsets is not None or self.key_lengths is not None

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(max(self.query.shape[3], 1)) if self.scale is None else self.scale

    @property
    def keys(self) -> int:
        """How many a row of the batch has room for."""
        return self.key.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        return self.query.shape[0], self.query.shape[2], self.query.shape[1], self.keys

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.query.dtype == torch.float64 else torch.float32

    def empty_results(self) -> tuple[Tensor, Tensor]:
        batch, queries, heads, _ = self.query.shape
        output = self.query.new_empty(batch, queries, heads, self.value.shape[3])
        return output, self.query.new_empty(batch, queries, heads, dtype=self.lse_dtype)


class Upstream(NamedTuple):
    """What the backward operator takes before the problem."""

    output: Tensor
    lse: Tensor
    grad_output: Tensor
    grad_lse: Tensor | None
    to_mask: bool
    """Whether the mask's gradient is wanted."""
