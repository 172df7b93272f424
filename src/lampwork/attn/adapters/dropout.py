"""`lw.attention` has no dropout, so a call that needs it goes to torch."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    """On `[batch, tokens, heads, dim]`. `is_causal` lines the first query up with the first key."""
    return F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=bool(query.shape[2] != key.shape[2]),
    ).transpose(1, 2)
