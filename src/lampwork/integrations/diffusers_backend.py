"""`set_attention_backend("lampwork")`, for the diffusers models that call `dispatch_attention_fn`."""

from __future__ import annotations

from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from lampwork.attn.api import attention
from lampwork.integrations.dropout import attention_with_dropout
from lampwork.integrations.registration import NAME


def register() -> None:
    _AttentionBackendRegistry.register(_member(AttentionBackendName, NAME))(attend)


def _member(names: Any, value: str) -> Any:
    """Diffusers takes only members of its enum, and Python has no public way to add one."""
    name = value.upper()
    if name not in names.__members__:
        member = str.__new__(names, value)
        vars(member).update(_name_=name, _value_=value, __objclass__=names, _sort_order_=len(names))
        setattr(names, name, member)
        names._member_map_[name] = names._value2member_map_[value] = member
        names._member_names_.append(name)
    return names[name]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """Attends over `[batch, tokens, heads, dim]`. Diffusers passes only the arguments that are named here."""
    if _parallel_config is not None:
        raise ValueError(f"the attention backend {NAME!r} does not support context parallelism")
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # to diffusers this is padding, where torch would read [queries, keys]
    return attend_like_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale, return_lse)


def attend_like_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    return_lse: bool = False,
) -> Any:
    if key.shape[0] != query.shape[0] and key.shape[0] == 1:  # one prompt for the whole batch
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    if not dropout:
        return attention(
            query, key, value, mask=mask, causal="top_left" if is_causal else False, scale=scale, return_lse=return_lse
        )
    if return_lse:
        raise ValueError(f"the attention backend {NAME!r} does not support return_lse together with dropout")
    return attention_with_dropout(query, key, value, mask, dropout, is_causal, scale)


register()
