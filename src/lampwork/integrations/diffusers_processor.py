"""A processor for diffusers' older `Attention` class, which calls torch directly and knows nothing of backends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lampwork.integrations.diffusers_backend import attend_like_sdpa


class LampworkAttnProcessor(AttnProcessor2_0):  # type: ignore[misc]
    """Diffusers' own processor, with `lw.attention` in the place of `scaled_dot_product_attention`."""

    # `Attention` reads this signature to choose which keywords to pass.
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Any:
        if attn.added_kv_proj_dim is not None:
            raise ValueError("Lampwork's processor replaces AttnProcessor2_0, which ignores added_kv_proj_dim")
        with _Rerouting():
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, temb)


class _Rerouting(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_sdpa if function is F.scaled_dot_product_attention else function)(*args, **(kwargs or {}))


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return attend_like_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale).transpose(1, 2)
