"""Many requests at once: what they share, and what they must not."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import lampwork as lw
from lampwork.generation.steps import Steps
from tests.generation.models import eager, prompt


class Steering:
    """Records each step, and holds it up until it is let go."""

    def __init__(self, monkeypatch):
        self.steps, self.goes, run = [], threading.Event(), Steps.run

        def held(steps, parts):
            assert self.goes.wait(60)
            self.steps.append([len(part.tokens) for part in parts])
            return run(steps, parts)

        monkeypatch.setattr(Steps, "run", held)


def drained(stream):
    list(stream)
    return stream.reply


def test_a_long_prompt_goes_in_parts_beside_a_reply(chat, llama, monkeypatch):
    steering, reply = Steering(monkeypatch), chat.stream(prompt(1), max_new_tokens=9, speculate=False)
    long = chat.stream(prompt(250, 1), max_new_tokens=2)
    steering.goes.set()
    assert (drained(reply).tokens, drained(long).tokens) == (
        eager(llama, prompt(1), 9),
        eager(llama, prompt(250, 1), 2),
    )
    assert [1, 128] in steering.steps
    assert [1, 122] in steering.steps


def test_replies_are_unchanged_when_they_outgrow_the_cache(chat, llama):
    prompts = [prompt(20 + n, n) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda one: chat.generate(one, max_new_tokens=150), prompts))
    assert [reply.tokens for reply in replies] == [eager(llama, one, 150) for one in prompts]
    assert chat.status()[:3] == (0, 0, 0)


def test_a_full_cache_queues_and_then_refuses(chat, monkeypatch):
    steering, chat.max_queue = Steering(monkeypatch), 2
    streams = [chat.stream(prompt(200, n), max_new_tokens=3) for n in range(4)]
    with pytest.raises(lw.BusyError, match="2 requests are waiting"):
        chat.generate(prompt(200, 5))
    assert chat.status()[:3] == (2, 2, 26)
    streams.pop().close()
    streams.append(chat.stream(prompt(200, 5), max_new_tokens=3))
    steering.goes.set()
    assert [len(drained(one).tokens) for one in streams] == [3] * 4


def test_leaving_a_stream_frees_its_pages(chat, monkeypatch):
    steering = Steering(monkeypatch)
    for _ in range(3):
        chat.stream(prompt(40), max_new_tokens=200)
    steering.goes.set()
    chat.generate(prompt(3, 1), max_new_tokens=3)
    assert chat.status()[:3] == (0, 0, 0)
    assert len(steering.steps) <= 4


def test_one_requests_nan_touches_no_other(llama):
    model, poison = copy.deepcopy(llama), 2
    model.model.embed_tokens.weight.data[poison] = torch.nan
    model.generation_config.suppress_tokens = [poison]
    chat, clean = lw.generator(model, max_length=64, cache_tokens=256), prompt(30)
    for _ in range(2):  # the second time, its pages have been another's
        bad, good = chat.stream([*clean[:20], poison, *clean[20:]]), chat.stream(clean, max_new_tokens=30)
        with pytest.raises(lw.GenerationError, match="NaN"):
            list(bad)
        assert drained(good).tokens == eager(model, clean, 30)


def test_a_failing_listener_ends_only_its_own_request(chat, llama):
    def listener(event):
        raise RuntimeError

    chat.submit(prompt(5), listener)
    assert chat.generate(prompt(6), max_new_tokens=20).tokens == eager(llama, prompt(6), 20)
    assert chat.status().running == 0


def test_speculation_takes_fewer_steps_for_the_same_tokens(chat, monkeypatch):
    (steering := Steering(monkeypatch)).goes.set()
    settings = {"max_new_tokens": 100, "temperature": 1.0, "seed": 1, "logit_bias": {7: 30, 8: 28}}
    plain = chat.generate(prompt(5), **settings, speculate=False)
    assert len(steering.steps) == 100
    assert chat.generate(prompt(5), **settings).tokens == plain.tokens
    assert len(steering.steps) < 180
    assert set(plain.tokens) == {7, 8}


@pytest.mark.parametrize(("format", "cache_dtype"), [("int8", None), ("int4", "int8")])
def test_a_quantized_model_gives_the_same_tokens_however_it_is_batched(format, cache_dtype, monkeypatch):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
    }
    model = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(vocab_size=300, num_hidden_layers=2, initializer_range=0.1, **sizes)
    )
    chat = lw.generator(model, max_length=400, quantize=format, cache_dtype=cache_dtype)
    logits, run = {}, Steps.run

    def remembering(steps, parts):
        results = run(steps, parts)
        for (context, tokens, _), rows in zip(parts, results, strict=True):
            seen = (*context.tokens[: context.computed], *tokens)
            assert (logits.setdefault(seen, rows[-1].copy()) == rows[-1]).all()
        return results

    monkeypatch.setattr(Steps, "run", remembering)
    prompts, draw = [prompt(length, length) for length in (1, 30, 150, 300)], random.Random(0)
    alone = [chat.generate(one, max_new_tokens=40, speculate=False).tokens for one in prompts]
    cuts = [(number, draw.randrange(30)) for number in range(4) for _ in range(3)]
    chat = lw.Generator(chat._opened, threads=1)  # with an empty cache
    streams = [chat.stream(prompts[n] + alone[n][:cut], max_new_tokens=40 - cut) for n, cut in cuts]
    assert [drained(one).tokens for one in streams] == [alone[n][cut:] for n, cut in cuts]
