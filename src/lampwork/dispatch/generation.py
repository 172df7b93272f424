"""The calls that transformers' `generate` makes. They are evened out, so that a few graphs serve all traffic."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_KINDS = ("full_attention", "sliding_attention")
_LAYER = r".*layers\[\d+\]\."
_DIMENSIONS = {
    r"(decoder_)?(input|position|token_type)_ids": (-2, -1),
    r"cache_position": (0,),
    r".*attention_mask\b.*": (0, -2, -1),
    r"(decoder_)?inputs_embeds|.*\bencoder_outputs\b.*": (0, 1),
    rf"{_LAYER}(keys|values)": (0, 2),
    rf"{_LAYER}\w+_states.*": (0,),
}
VARYING_IN_A_STEP = ",".join(
    [
        *(f"({source})$:{dimension}" for source, dimensions in _DIMENSIONS.items() for dimension in dimensions),
        rf"{_LAYER}(cumulative_length|cumulative_length_int|max_cache_len)$",
    ]
)
"""In the form of the option `dynamic_sources`."""
VARYING_IN_AN_ENCODER = (
    ",".join(f"(input_ids|attention_mask|input_values)$:{n}" for n in (0, 1)) + ",(input_features|pixel_values)$:0"
)


def cache_of(kwargs: dict[str, Any]) -> Any:
    """It is None unless the call is a step of generation."""
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    return cache if hasattr(cache, "get_seq_length") and hasattr(cache, "is_compileable") else None


def can_generate(function: Callable[..., Any]) -> bool:
    model = getattr(function, "__self__", None)
    return hasattr(model, "prepare_inputs_for_generation")


def with_mask(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of an encoder-decoder's `generate`. With a mask, plain tokens share a padded batch's graphs."""
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    config = getattr(model, "config", None)
    takes_tokens = getattr(config, "is_encoder_decoder", False) and model.main_input_name == "input_ids"
    if not takes_tokens or not isinstance(ids, Tensor):
        return kwargs
    if (mask := kwargs.get("attention_mask")) is not None:
        return kwargs | {"attention_mask": mask.long()} if getattr(mask, "dtype", None) == torch.bool else kwargs
    is_padded = (pad := getattr(config, "pad_token_id", None)) is not None and (ids == pad).any()
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters and "encoder_outputs" not in kwargs
    return kwargs | {"attention_mask": torch.ones_like(ids)} if takes_mask and not is_padded else kwargs


def _spelled_out(mask: Any, cache: Any, ids: Tensor, is_sliding: bool | None = None) -> Any:
    """For a static cache `generate` makes the mask, but leaves out that of a first step which is only causal."""
    if isinstance(mask, dict):
        return {
            kind: _spelled_out(one, cache, ids, "sliding" in kind) if kind in _KINDS else one
            for kind, one in mask.items()
        }
    widths = {one.max_cache_len for one in cache.layers if is_sliding in (None, one.is_sliding)}
    if mask is not None or len(widths) != 1 or cache.get_seq_length() != 0 or ids.shape[1] > min(widths):
        return mask
    return torch.ones(len(ids), 1, ids.shape[1], min(widths), dtype=torch.bool, device=ids.device).tril()


class Steps:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._takes_mask = "attention_mask" in inspect.signature(function).parameters
        self._entries: weakref.WeakKeyDictionary[Any, list[list[Tensor]]] = weakref.WeakKeyDictionary()
        """For each layer of each model, keys and values of no length, like those that an earlier cache held."""

    def even_out(self, model: Any, kwargs: dict[str, Any], cache: Any) -> dict[str, Any]:
        """The same call, with a mask and with a static cache that has its memory. Each spares a graph."""
        layers, ids = getattr(cache, "layers", ()), kwargs.get("input_ids")
        if isinstance(mask := kwargs.get("attention_mask"), Tensor) and (mask.dim(), mask.dtype) == (2, torch.bool):
            kwargs = kwargs | {"attention_mask": mask.long()}
        if not (isinstance(ids, Tensor) and layers and all(hasattr(one, "keys") for one in layers)):
            return kwargs
        if cache.is_compileable:
            if not layers[0].is_initialized:
                self._allocate(model, layers, len(ids))
            if self._takes_mask and model.config._attn_implementation == "sdpa":
                kwargs = kwargs | {"attention_mask": _spelled_out(kwargs.get("attention_mask"), cache, ids)}
        elif self._takes_mask and kwargs.get("attention_mask") is None and kwargs.get("position_ids") is not None:
            # `generate` has dropped a mask of ones.
            kwargs = kwargs | {"attention_mask": ids.new_ones(len(ids), cache.get_seq_length() + ids.shape[1])}
        return dict(sorted(kwargs.items()))

    def learn(self, model: Any, cache: Any) -> None:
        if model not in self._entries and not torch.is_autocast_enabled("cpu"):
            held = [[getattr(one, name, None) for name in ("keys", "values")] for one in getattr(cache, "layers", ())]
            if all(isinstance(one, Tensor) and one.dim() == 4 for pair in held for one in pair):
                self._entries[model] = [
                    [x.new_empty(1, x.shape[1], 0, x.shape[3]) for x in pair if x is not None] for pair in held
                ]

    def _allocate(self, model: Any, layers: Any, rows: int) -> None:
        if len(layers) == len(entries := self._entries.get(model, ())) and not torch.is_autocast_enabled("cpu"):
            for layer, pair in zip(layers, entries, strict=True):
                if (pair[0].dtype, pair[0].device) == (model.dtype, model.device) and not layer.is_initialized:
                    layer.lazy_initialization(*(one.expand(rows, -1, -1, -1) for one in pair))
                    if layer.keys.is_cpu:  # the mark is for CUDA graphs, and would fix the sizes
                        layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
