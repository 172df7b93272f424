"""Tiny models whose next token depends on all of the past, and what eager makes of them."""

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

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


TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tokenizer():
    """It has a token for each byte, so most characters take several, and a few for words."""
    alphabet, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [(a, b) for a in "aeiou" for b in "nrstl"]
    pieces = ["<|pad|>", "<|end|>", "<|start|>", *alphabet, *map("".join, merges)]
    inner = Tokenizer(BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(pieces[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )


def whisper():
    model = build("whisper")
    settings = {
        "lang_to_id": {"<|en|>": 290, "<|de|>": 291},
        "task_to_id": {"transcribe": 292},
        "is_multilingual": True,
    }
    settings |= {"no_timestamps_token_id": 293, "begin_suppress_tokens": None, "suppress_tokens": [5]}
    vars(model.generation_config).update(settings)
    return model
