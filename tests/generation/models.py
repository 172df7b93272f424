"""Tiny models whose next token depends on all of the past, and what eager makes of them."""

import torch

from benchmarks import tiny_models


def build(name):
    """With the usual small weights attention is nearly uniform, and a wrong position would go unseen."""
    model, _ = tiny_models.build(f"transformers/{name}")
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() > 1 and 0 < weight.std() < 0.05:
            weight.data *= 6
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 1
    return model


def prompt(length, seed=0):
    return torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def eager(model, tokens, count, **settings):
    ids = torch.tensor([tokens])
    settings = {"max_new_tokens": count, "do_sample": False, "num_beams": 1} | settings
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return generated[0, 1 if model.config.is_encoder_decoder else len(tokens) :].tolist()
