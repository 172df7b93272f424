"""What is traced in place of a function of torch's that gives another answer while it is being compiled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_eager_encode = nn.TransformerEncoder.forward


def encode(
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Where all padding is on the right, eager drops it by way of a nested tensor, and puts zeros in its place."""
    if src_key_padding_mask is None or mask is not None or not _may_nest(encoder, src):
        return _eager_encode(encoder, src, mask, src_key_padding_mask, is_causal)
    output, is_padding = src, src_key_padding_mask != 0
    on_the_right = (is_padding[:, :-1] <= is_padding[:, 1:]).all()
    for layer in encoder.layers:
        output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
    output = output.masked_fill((on_the_right & is_padding)[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _may_nest(encoder: Any, src: Tensor) -> bool:
    """Without `mask_check`, torch nests under a compiler too."""
    first = encoder.layers[0]
    if not (getattr(encoder, "use_nested_tensor", False) and getattr(encoder, "mask_check", True)):
        return False
    if first.training or src.dim() != 3 or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))


SUBSTITUTES = {_eager_encode.__code__: encode}
