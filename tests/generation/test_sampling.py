"""Which tokens may come, against transformers' own rules."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

import lampwork as lw
from lampwork.generation.sampling import Sampler
from lampwork.generation.settings import Settings
from tests.generation.models import eager, prompt


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 4}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.9, "min_p": 0.1}, {"top_p": 0.0}],
)
def test_the_distribution_is_transformers(settings):
    logits, draws = torch.randn(1, 20, generator=torch.Generator().manual_seed(0)), 4000
    scores = logits / 0.8
    for name, kind in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        scores = (
            getattr(transformers, f"{kind}LogitsWarper")(settings[name])(None, scores) if name in settings else scores
        )
    sampler, expected = Sampler(Settings(temperature=0.8, seed=0, **settings), {}), scores[0].softmax(0).numpy()
    counts = np.bincount([sampler.choose(logits[0].numpy().copy(), [0], 1, False) for _ in range(draws)], minlength=20)
    assert not counts[expected == 0].any()
    assert (abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected)).all()


def test_a_seed_repeats_a_reply(chat):
    first, again, other = (
        chat.generate(prompt(4), temperature=1.0, seed=seed, max_new_tokens=20) for seed in (-5, -5, 6)
    )
    assert first.tokens == again.tokens != other.tokens


def test_the_generation_config_is_the_default(llama):
    model, plain = copy.deepcopy(llama), eager(llama, prompt(9), 40)
    settings = {
        "repetition_penalty": 1.05,
        "no_repeat_ngram_size": 2,
        "min_new_tokens": 9,
        "eos_token_id": [plain[3], plain[30]],
    }
    settings |= {"begin_suppress_tokens": plain[:1], "bad_words_ids": [plain[5:7]], "forced_eos_token_id": 9}
    vars(model.generation_config).update(settings)
    chat = lw.generator(model, max_length=256, cache_tokens=512, max_sequences=8)
    for seed in range(4):
        reply = chat.generate(prompt(9, seed), max_new_tokens=40)
        assert reply.tokens == eager(model, prompt(9, seed), 40)
        assert reply.finish_reason == ("stop" if reply.tokens[-1] in settings["eos_token_id"] else "length")
    assert chat.generate(prompt(9), max_new_tokens=30, repetition_penalty=3).tokens == eager(
        model, prompt(9), 30, repetition_penalty=3.0
    )


def test_penalties_count_only_the_reply():
    sampler = Sampler(Settings(temperature=0, presence_penalty=0.5, frequency_penalty=1), {})
    sampler.choose(logits := np.zeros(4, np.float32), [0, 1, 1, 2], 1, False)
    assert logits.tolist() == [0, -2.5, -1.5, 0]


def test_a_schema_is_followed(chat):
    properties = {"size": {"type": "integer", "minimum": 3, "maximum": 40}, "colour": {"enum": ["grün", "红"]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    for seed in range(5):
        reply = chat.generate("Go", schema=schema, temperature=1.5, seed=seed)
        assert (reply.finish_reason, list(found := json.loads(reply.text))) == ("stop", ["size", "colour"])
        assert 3 <= found["size"] <= 40
        assert found["colour"] in ("grün", "红")


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        (prompt(257), {}, "257 tokens, and must have from 1 to 256"),
        ("x" * 10**7, {}, "10000000 characters"),
        ([], {}, "0 tokens"),
        ([5, 300], {}, "below 300, not 300"),
        ([[5]], {}, "whole number"),
        ("\ud800", {}, "surrogates"),
        ([{"role": "end", "content": ""}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "text"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias"),
        ("a", {"schema": {"type": "colour"}}, "schema cannot be used"),
        ("a", {"language": "en"}, "no language"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(chat, given, settings, message):
    with pytest.raises(ValueError, match=message):
        chat.stream(given, **settings)


def test_a_reply_ends_at_max_length(chat):
    replies = [chat.generate(prompt(length)) for length in (250, 256)]
    assert [(len(reply.tokens), reply.finish_reason) for reply in replies] == [(6, "length"), (0, "length")]
