"""Makes up an input for a diffusers model, from its configuration and the parameters of its `forward`."""

from __future__ import annotations

import inspect
from typing import Any

import torch

TEXT_TOKENS, LATENT_SIDE, FRAMES = 77, 32, 3
_TEXT_WIDTHS = (
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "encoder_hid_dim",
    "cross_attention_dim",
)


def diffusion_example(model: Any) -> dict[str, Any]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    first, side = next(iter(takes)), config.get("sample_size") or LATENT_SIDE
    sides = (side, side) if isinstance(side, int) else tuple(side)
    frames = [FRAMES] if any(isinstance(one, torch.nn.Conv3d) for one in model.modules()) else []
    inputs: dict[str, Any] = {first: torch.randn(1, config.get("in_channels", 3), *frames, *sides)}
    if "timestep" in takes:
        inputs["timestep"] = torch.tensor([500])
    if width := next(filter(None, map(config.get, _TEXT_WIDTHS)), None):
        inputs["encoder_hidden_states"] = torch.randn(1, TEXT_TOKENS, width)
    if "pooled_projections" in takes:
        inputs["pooled_projections"] = torch.randn(1, config.pooled_projection_dim)
    if config.get("num_embeds_ada_norm") and "class_labels" in takes:
        inputs["class_labels"] = torch.tensor([1])
    if config.get("addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": torch.randn(1, pooled), "time_ids": torch.ones(1, 6)}
    elif "added_cond_kwargs" in takes and getattr(model, "use_additional_conditions", False):
        inputs["added_cond_kwargs"] = {"resolution": torch.ones(1, 2), "aspect_ratio": torch.ones(1, 1)}
    if "img_ids" in takes:  # its image is a sequence of patches, with a position for each
        inputs[first], axes = inputs[first].flatten(2).mT.contiguous(), len(config.axes_dims_rope)
        positions = torch.cartesian_prod(*(torch.arange(size) for size in (*[1] * (axes - 2), *sides))).float()
        inputs |= {"img_ids": positions, "txt_ids": torch.zeros(TEXT_TOKENS, axes), "timestep": torch.tensor([0.5])}
    if config.get("guidance_embeds"):
        inputs["guidance"] = torch.tensor([3.5])
    return inputs
