"""Models from transformers, called as that library's users call them."""

import pytest
import torch
import transformers as hf
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore::FutureWarning")]

SMALL = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
SMALL |= {"pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.3}
STATIC = {"cache_implementation": "static"}


def ids(*shape):
    return torch.randint(1, 99, shape)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2)).eval()


def sliding():
    sizes = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8}
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**sizes)).eval()


def assert_generates_alike(fast, model, batch, length, padding, **options):
    x = ids(batch, length)
    x[0, :padding] = 0
    options |= {"attention_mask": x != 0, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (one.generate(x, **options) for one in (fast, model))
    assert_close((actual.sequences, actual.logits), (expected.sequences, expected.logits), atol=1e-4, rtol=1e-4)


def second_turn(model, first, second):
    reply = model.generate(first, max_new_tokens=3, return_dict_in_generate=True)
    return model.generate(
        torch.cat([reply.sequences, second], 1), past_key_values=reply.past_key_values, max_new_tokens=3
    )


@pytest.mark.parametrize(("build", "most_graphs"), [(llama, 3), (sliding, 4)])
def test_a_few_graphs_serve_ordinary_traffic(build, most_graphs):
    model = build()
    fast = lw.compile(model, strict=True, on_limit="error")
    for sizes in ((1, 5, 0), (1, 1, 0), (2, 9, 2), (3, 19, 0)):
        assert_generates_alike(fast, model, *sizes)
    assert_generates_alike(fast, model, 1, 6, 0, num_beams=2)
    turns = ids(1, 5), ids(1, 4)
    assert_close(second_turn(fast, *turns), second_turn(model, *turns))
    for sizes in ((1, 5, 0), (2, 12, 1)):
        assert_generates_alike(fast, model, *sizes, **STATIC)
    assert (lw.explain(fast).graphs <= most_graphs, lw.explain(fast).notes) == (True, [])


def test_the_encoder_is_compiled_too():
    sizes = {"vocab_size": 99, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)).eval()
    fast = lw.compile(model, strict=True)
    for sizes in ((1, 7, 0), (2, 20, 3)):
        assert_generates_alike(fast, model, *sizes)
    with torch.profiler.profile() as profile:
        fast.generate(ids(1, 5), max_new_tokens=2)
    assert "aten::linear" not in {event.key for event in profile.key_averages()}
    assert lw.explain(fast).graphs == 3


def test_a_call_with_the_defaults_is_one_graph_and_exports(packaged):
    model, x = llama(), ids(2, 7)
    assert_close(lw.compile(model, fullgraph=True, strict=True)(x).logits, model(x).logits, atol=1e-4, rtol=1e-4)
    assert_close(packaged(model, (x,))(x).logits, model(x).logits, atol=1e-4, rtol=1e-4)
    assert model.config.use_cache
    with pytest.raises(lw.PackageError, match="use_cache=False"):
        packaged(model, (x,), {"use_cache": True})


def test_hidden_states_of_a_fresh_model():
    model, x = hf.BertModel(hf.BertConfig(**SMALL)).eval(), ids(2, 8)
    actual = lw.compile(model, fullgraph=True)(x, output_hidden_states=True).hidden_states
    assert_close(actual, model(x, output_hidden_states=True).hidden_states, atol=1e-4, rtol=1e-4)


def test_mamba_has_one_graph_for_every_length(packaged):
    model = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=99, hidden_size=32, num_hidden_layers=1, state_size=8)).eval()
    fast = lw.compile(model, dynamic=True, fullgraph=True, strict=True)
    package = packaged(model, (ids(2, 5),), dynamic_shapes=({1: Dim.DYNAMIC},))
    for x in (ids(2, 5), ids(2, 31)):
        assert_close([fast(x).logits, package(x).logits], [model(x).logits] * 2, atol=1e-4, rtol=1e-4)
    assert (lw.explain(fast).graphs, package.needs_torch) == (1, False)


def test_transformers_compiles_with_our_backend():
    model, x, config = llama(), ids(1, 5), hf.CompileConfig(backend="lampwork")
    config._compile_all_devices = True
    expected, before = model.generate(x, max_new_tokens=4, **STATIC), lw.counters.graphs
    assert_close(model.generate(x, max_new_tokens=4, compile_config=config, **STATIC), expected)
    assert lw.counters.graphs > before
