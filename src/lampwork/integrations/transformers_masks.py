"""The masks that transformers builds for Lampwork.

Models slice masks and add to them, so each gets the tensor that it expects. A plain one also carries a `Band` that says
the same in options. A tensor derived from it has no band, and so is taken as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
)

from lampwork.attn.api import Causal
from lampwork.support.pytorch.state import constant_to_dynamo

# These drop queries where a mask of None would not survive it, unless the implementation is called "sdpa".
_NEED_FULL_MASKS = ("gemma4_unified",)


class Band(NamedTuple):
    """Arguments of `lw.attention`."""

    causal: Causal
    window: tuple[int, int] | None
    mask: Tensor | None


def build_mask(*, config: Any = None, **request: Any) -> Tensor | None:
    mask: Tensor | None
    if follows_sdpa(type(config)):
        mask = sdpa_mask(**request)
    else:
        mask = eager_mask(**{**request, "allow_is_bidirectional_skip": False})
    if mask is not None and (band := _band(config, **request)) is not None:
        mask.lampwork_band = band  # type: ignore[union-attr]
    return mask


def band_of(mask: Tensor, queries: int, keys: int) -> Band | None:
    band: Band | None = getattr(mask, "lampwork_band", None)
    return band if band is not None and mask.shape[2] == queries and mask.shape[3] == keys else None


@constant_to_dynamo
def follows_sdpa(config_class: type) -> bool:
    """Whether its models take boolean masks, and say by `is_causal` what a mask of None means.

    The others add masks to scores, some without ever calling us, and transformers does not stop them from choosing us.
    """
    return _follows_sdpa(config_class)


@functools.cache
def _follows_sdpa(config_class: type) -> bool:
    from transformers import PreTrainedModel  # not above, since importing it runs the adapter, which imports this

    if getattr(config_class, "model_type", "").startswith(_NEED_FULL_MASKS):
        return False
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config_class]
    return bool(models) and all(model._supports_sdpa for model in models)


def _descendants(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def _band(
    config: Any,
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Band | None:
    """Transformers allows a skip only if nothing but padding and `local_size` is laid over that pattern."""
    if isinstance(q_offset, Tensor) or isinstance(kv_offset, Tensor):
        return None
    if mask_function is causal_mask_function or mask_function is bidirectional_mask_function:
        local_size = None  # some models give one for layers that have no window
    elif local_size is None or not _is_sliding(config, local_size):
        return None

    causal: Causal
    if allow_is_causal_skip and q_offset + q_length == kv_offset + kv_length:
        causal = "bottom_right"
    elif allow_is_causal_skip and q_offset == kv_offset:
        causal = "top_left"  # the first tokens of a static cache
    elif allow_is_bidirectional_skip and (local_size is None or q_offset + q_length == kv_offset + kv_length):
        causal = False
    else:
        return None

    window = None if local_size is None else (local_size - 1, 0) if causal else (local_size, local_size)
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return Band(causal, window, None if padding is None else padding[:, None, None, kv_offset : kv_offset + kv_length])


def _is_sliding(config: Any, local_size: int) -> bool:
    """Chunked attention has a `local_size` too."""
    sliding, chunk = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
    return local_size == sliding and local_size != chunk
