"""`lw.attention` has no dropout, so a call that needs it goes to torch."""

from __future__ import annotations

from torch import Tensor

from lampwork.attn.backends.sdpa import torch_attention


def attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    """Attends over `[batch, tokens, heads, dim]`. `is_causal` lines the first query up with the first key."""
    return torch_attention(query, key, value, mask, is_causal, scale, dropout).transpose(1, 2)
