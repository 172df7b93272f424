"""What `generator` makes of a model, and what it refuses."""

import copy

import numpy as np
import pytest
import torch
import transformers

import lampwork as lw
from benchmarks import tiny_models
from tests.generation import models
from tests.generation.models import build, eager, prompt


def remade(model, **changes):
    config = copy.deepcopy(model.config)
    vars(config).update(changes)
    other = type(model)(config).eval()
    other.load_state_dict(model.state_dict())
    other.generation_config = model.generation_config
    return other


def test_the_model_is_left_as_it_was_and_may_change_afterwards(llama):
    model, expected = copy.deepcopy(llama).train(), eager(llama, prompt(8), 12)
    chat = lw.generator(model, max_length=256, cache_tokens=512, max_sequences=8)
    assert model.training
    assert eager(model, prompt(8), 12) == expected
    model.lm_head.weight.data.zero_()
    assert chat.generate(prompt(8), max_new_tokens=12).tokens == expected


def test_a_soft_cap():
    model = remade(build("gemma2"), attn_logit_softcapping=0.05, _attn_implementation_internal="eager")
    expected = eager(model, prompt(30), 20, repetition_penalty=9.0)
    assert expected != eager(remade(model, attn_logit_softcapping=None), prompt(30), 20, repetition_penalty=9.0)
    assert (
        lw.generator(model, max_length=64).generate(prompt(30), max_new_tokens=20, repetition_penalty=9).tokens
        == expected
    )


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_rotation_that_depends_on_the_length_is_served_up_to_its_first_limit(llama, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 48}
    rope |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8} if kind == "longrope" else {}
    model = remade(llama, rope_parameters=rope, max_position_embeddings=96 if kind == "longrope" else 48)
    assert lw.generator(model).generate(prompt(30)).tokens == eager(model, prompt(30), 18)
    with pytest.raises(ValueError, match="up to 48 tokens"):
        lw.generator(model, max_length=49)


def test_a_model_that_is_quantized_already(llama):
    model = lw.quantize(copy.deepcopy(llama), "int8")
    tokens = lw.generator(model, max_length=64).generate(prompt(20), max_new_tokens=20).tokens
    with torch.no_grad():
        logits = model(torch.tensor([prompt(20) + tokens[:-1]])).logits[0, 19:]
    assert (logits.amax(1) - logits[range(20), tokens]).max() < 0.1 * logits.std()


def test_whisper_from_a_waveform():
    model, waveform = models.whisper(), np.sin(np.arange(9000) ** 1.3 / 50)
    features = transformers.WhisperFeatureExtractor(chunk_length=1)(waveform, sampling_rate=16000, return_tensors="pt")

    @torch.no_grad()
    def transcribed(language):
        def logits():
            return model(features.input_features, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]

        tokens = [1]
        tokens += [language or 290 + int(logits()[290:292].argmax()), 292, 293]
        for _ in range(12):
            tokens.append(int(logits().index_fill(0, torch.tensor(5), -torch.inf).argmax()))
        return tokens[4:]

    chat = lw.generator(model, max_length=16)
    streams = [chat.stream(waveform, language=language) for language in (None, "en", "de")]
    assert [list(one) and one.reply.tokens for one in streams] == list(map(transcribed, (None, 290, 291)))
    long = chat.generate(np.concatenate([waveform, np.zeros(5000), waveform, waveform]))
    assert (long.tokens[:12], len(long.tokens)) == (transcribed(None), 36)
    with pytest.raises(ValueError, match="takes a waveform"):
        chat.generate("words")


def test_refusals_give_their_reason(llama):
    mixing, reading = copy.deepcopy(llama), copy.deepcopy(llama)
    mixing.model.norm.register_forward_hook(lambda module, args, x: x + x.mean(1, keepdim=True))
    reading.model.norm.register_forward_hook(lambda module, args, x: x * (1 + 0 * x.sum().item()))
    recurrent = transformers.RwkvForCausalLM(transformers.RwkvConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2))
    for model, reason in (
        (mixing, "computed in parts"),
        (reading, "reads a number from a tensor.*test_kinds_of_model.py"),
        (tiny_models.build("transformers/bert")[0], "no head for generating"),
        (recurrent, "takes no cache"),
    ):
        with pytest.raises(lw.UnsupportedError, match=f"{type(model).__name__} cannot be served, because .*{reason}"):
            lw.generator(model, max_length=32)
    with pytest.raises(TypeError, match="not a Linear"):
        lw.generator(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="cache_tokens must be at least 64"):
        lw.generator(llama, max_length=64, cache_tokens=32)
