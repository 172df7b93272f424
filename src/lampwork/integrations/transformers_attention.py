"""`attn_implementation="lampwork"`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from lampwork.attn.api import attention
from lampwork.attn.varlen import Varlen
from lampwork.integrations.dropout import attention_with_dropout
from lampwork.integrations.registration import NAME
from lampwork.integrations.transformers_masks import Band, band_of, build_mask, follows_sdpa


def register() -> None:
    # The mask first: for a name that has no mask function, transformers builds no masks.
    AttentionMaskInterface.register(NAME, build_mask)
    AttentionInterface.register(NAME, attend)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, dim]`. Returns `[batch, tokens, heads, dim]`, and None for the weights."""
    _check_extras(attention_mask, extras)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if query.shape[0] != key.shape[0] and query.shape[0] == 1:  # learned queries, which the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    queries, keys = query.shape[1], key.shape[1]
    sinks, varlen = _sinks(extras), _varlen(extras, queries, keys)
    if attention_mask is None:
        band = _implied_band(module, is_causal, queries, varlen is not None, extras.get("sliding_window"))
    else:
        band = Band(False, None, attention_mask)

    if dropout and module.training:
        for name, option in (("a soft cap", softcap), ("attention sinks", sinks), ("cu_seq_lens_q", varlen)):
            if option is not None:
                raise _refusal(f"attention dropout together with {name}")
        return _drop_out(query, key, value, band, position_bias, dropout, scaling), None

    if attention_mask is not None and (plain := band_of(attention_mask, queries, keys)) is not None:
        band = plain
    result = attention(
        query,
        key,
        value,
        causal=band.causal,
        window=band.window,
        mask=_with_bias(band.mask, position_bias),
        scale=scaling,
        softcap=softcap,
        varlen=varlen,
        return_lse=sinks is not None,
    )
    if sinks is None:
        return result, None
    # A sink is one more key, whose value is zero: it only takes its share of the softmax.
    output, lse = result
    return (output * torch.sigmoid(lse[..., None] - sinks)).to(output.dtype), None


def _refusal(what: str) -> ValueError:
    return ValueError(f'attn_implementation="{NAME}" does not support {what}; use "eager" for this')


def _check_extras(mask: Tensor | None, extras: dict[str, Any]) -> None:
    """Models pass on all their keywords, so most of these are no concern of attention's."""
    if extras.get("output_attentions"):
        raise _refusal("output_attentions=True, since it never holds the weights")
    for name in ("block_indices", "block_table"):
        if extras.get(name) is not None:
            raise _refusal(name)
    if extras.get("indices") is not None and mask is None:  # a mask that comes with them says the same
        raise _refusal("sparse indices without a mask")


def _implied_band(module: nn.Module, is_causal: bool | None, queries: int, is_packed: bool, width: int | None) -> Band:
    """What a model means by passing no mask."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:
        is_causal = follows_sdpa(type(getattr(module, "config", None)))
    if is_packed:  # as for FlashAttention, whose keywords these are
        return Band("bottom_right" if is_causal else False, (width - 1, width - 1) if width else None, None)
    # One query is the newest token, and sees all. Several are the first, and any further keys are a cache's spare room.
    return Band("top_left" if is_causal and queries > 1 else False, None, None)


def _sinks(extras: dict[str, Any]) -> Tensor | None:
    """The attention sinks, in a shape that broadcasts to `[batch, tokens, heads, 1]`."""
    each_head: Tensor | None = extras.get("s_aux")
    each_query: Tensor | None = extras.get("sinks")
    if each_head is not None:
        return each_head.reshape(-1, 1)
    return None if each_query is None else each_query.transpose(1, 2)


def _varlen(extras: dict[str, Any], queries: int, keys: int) -> Varlen | None:
    query_offsets, key_offsets = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if query_offsets is None and key_offsets is None:
        return None
    if query_offsets is None or key_offsets is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    max_query, max_key = extras.get("max_length_q"), extras.get("max_length_k")
    return Varlen(
        query_offsets, key_offsets, queries if max_query is None else max_query, keys if max_key is None else max_key
    )


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _drop_out(
    query: Tensor, key: Tensor, value: Tensor, band: Band, bias: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    mask, is_causal = band.mask, band.causal is not False
    if is_causal and bias is not None:  # torch takes a mask or `is_causal`, not both
        mask, is_causal = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool, device=query.device).tril(), False
    return attention_with_dropout(query, key, value, _with_bias(mask, bias), dropout, is_causal, scale).contiguous()


register()
