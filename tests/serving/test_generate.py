"""Hugging Face's `generate` over a compiled `forward`, on tiny random models."""

import pytest
import torch

import lampwork as lw
from tests.engines import slow_with_inductor

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.both_machines
COMMON = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.3}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": {**LAYERS, "num_hidden_layers": 2},
    "qwen2": LAYERS,
    "qwen3": LAYERS,
    "mistral": {**LAYERS, "sliding_window": 10},
    "gemma2": {**LAYERS, "num_hidden_layers": 2, "sliding_window": 10},  # a layer of each kind
    "gpt2": {"n_embd": 32, "n_head": 4},
}
CACHES = {"static": "static", "default": None}
slow = pytest.mark.slow


class Generator:
    def __init__(self, family, cache, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **{"num_hidden_layers": 1} | COMMON | FAMILIES[family])
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
        self.eager, self.fast = self.model.forward, lw.compile(self.model.forward, strict=True, on_limit="error")
        self.settings = {"cache_implementation": CACHES[cache], "return_dict_in_generate": True, "output_logits": True}
        self.settings["disable_compile"] = True  # on a GPU, `generate` would put torch.compile around ours

    def both(self, lengths, new_tokens, **settings):
        """Ours and eager's, from prompts of these lengths, padded on the left."""
        mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(2, COMMON["vocab_size"], mask.shape) * mask
        ids, mask = ids.to(self.model.device), mask.to(self.model.device)
        for forward in (self.fast, self.eager):
            self.model.forward = forward
            torch.manual_seed(1)
            yield self.model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **self.settings, **settings)

    def check(self, lengths, new_tokens, **settings):
        actual, expected = self.both(lengths, new_tokens, **settings)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)

    def graphs(self):
        """How many there are. Each must be whole, and an entry that another process could use."""
        report, entries = lw.explain(self.fast), self.fast._lampwork_dispatcher.state.entries
        assert (report.graph_breaks, report.fallback_ops, report.notes) == ([], [], [])
        assert [linked.entry.tie for linked in entries] == [None] * report.graphs
        assert not any("torch._dynamo" in str(linked.entry.to_json()) for linked in entries)
        return report.graphs


@pytest.mark.parametrize("cache", ["static", pytest.param("default", marks=slow)])
@slow_with_inductor
def test_two_graphs_serve_every_prompt_and_length(cache, device):
    generator = Generator("llama", cache, device=device)
    generator.check([5], 20)
    assert generator.graphs() == 2
    for length, new_tokens in [(7, 30), (11, 3), (2, 45), (5, 20)]:
        generator.check([length], new_tokens)
    generator.check([6], 12, do_sample=True, top_p=0.9)
    assert generator.graphs() == 2


@slow
@pytest.mark.parametrize("cache", CACHES)
def test_padded_batches_and_beams(cache):
    generator = Generator("gpt2", cache)
    generator.check([6, 4, 1], 8)
    generator.check([6, 4, 1], 8, num_beams=2)
    generator.check([3, 9], 12, do_sample=True)
    assert generator.graphs() == 2


@slow
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "gemma2", "gpt2"])
def test_other_families(family, cache):
    generator = Generator(family, cache)
    generator.check([5], 24)
    assert generator.graphs() <= (3 if "sliding_window" in FAMILIES[family] else 2)


@slow
@pytest.mark.parametrize("cache", CACHES)
def test_bfloat16_is_as_near_to_float32_as_eager_is(cache):
    generator = Generator("llama", cache, torch.bfloat16)
    actual, expected = generator.both([5], 12, prefix_allowed_tokens_fn=lambda _, ids: [2 + len(ids)])
    assert generator.graphs() == 2
    exact = generator.model.float()(actual.sequences).logits[0, 4:-1]
    ours, eagers = ((torch.cat(one.logits) - exact).norm() for one in (actual, expected))
    assert ours <= 1.5 * eagers
