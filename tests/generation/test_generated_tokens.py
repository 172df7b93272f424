"""Greedy tokens are eager's: alone, after a cached prefix, and in a mixed batch."""

import pytest

import lampwork as lw
from benchmarks.tiny_models import TRANSFORMERS
from tests.generation.models import build, eager, prompt

QUICK = ["gemma2", "qwen3_moe", "bloom", "lfm2", "mamba", "bart", "t5"]
ALL = [*TRANSFORMERS["AutoModelForCausalLM"].split(), *TRANSFORMERS["AutoModelForSeq2SeqLM"].split()]
COUNT = 20


@pytest.mark.filterwarnings("error::lampwork.PerformanceWarning")
@pytest.mark.parametrize("name", [pytest.param(one, marks=[] if one in QUICK else pytest.mark.slow) for one in ALL])
def test_greedy_tokens_are_eagers(name):
    model = build(name)
    chat, first = lw.generator(model, max_length=128), prompt(37)
    alone = chat.generate(first, max_new_tokens=COUNT)
    assert (alone.tokens, alone.finish_reason, alone.cached_tokens) == (eager(model, first, COUNT), "length", 0)

    prompts = [first, first + alone.tokens + prompt(5, 1), prompt(1, 2), prompt(90, 3), first[:21] + prompt(9, 4)]
    streams = [chat.stream(one, max_new_tokens=COUNT - n) for n, one in enumerate(prompts)]
    assert [len(list(one)) for one in streams] == [COUNT - n for n in range(len(prompts))]
    assert [one.reply.tokens for one in streams] == [eager(model, one, COUNT - n) for n, one in enumerate(prompts)]
    cached = [36, 37 + COUNT - 1, 0, 0, 0 if chat.description.states else 21]
    assert [one.reply.cached_tokens for one in streams] == ([0] * 5 if model.config.is_encoder_decoder else cached)
