"""Models from transformers and diffusers, made small and with random weights."""

import pytest
import torch
from torch.testing import assert_close

import lampwork as lw
from tests.versions import MASKED_BATCH_OF_ONE_RECOMPILES

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def is_one_graph_with_an_entry(fast):
    report = lw.explain(fast)
    return (report.graphs, report.notes) == (1, [])


@pytest.mark.parametrize("dynamic", [True, {"input_ids": (0, 1), "attention_mask": (0, 1)}])
def test_an_encoder_is_one_graph_for_any_batch_and_length(dynamic):
    model = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    fast = lw.compile(model, fullgraph=True, dynamic=dynamic)
    for shape in ((1, 16), (3, 16), (3, 40), (7, 131)):
        ids = torch.randint(50, shape)
        actual, expected = fast(ids, attention_mask=ids > 5), model(ids, attention_mask=ids > 5)
        assert (type(actual), list(actual), actual.attentions) == (type(expected), list(expected), None)
        assert actual[0] is actual.last_hidden_state
        assert_close(actual, expected)
    assert (lw.explain(fast).graphs, lw.explain(fast).notes) == (1 + MASKED_BATCH_OF_ONE_RECOMPILES, [])


def test_a_config_takes_effect_at_the_next_call():
    model = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    fast, ids = lw.compile(model, fullgraph=True), torch.randint(50, (1, 4))
    assert [type(fast(ids)) for _ in range(4)] == [type(model(ids))] * 4
    model.config.return_dict = False
    assert type(fast(ids)) is tuple


def test_generate_runs_the_compiled_module():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    fast, ids = lw.compile(model, fullgraph=True), torch.randint(3, 50, (1, 4))
    keywords = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    assert_close(fast.generate(ids, **keywords), model.generate(ids, **keywords))
    assert 1 <= lw.explain(fast).graphs <= 3


def test_save_pretrained(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    lw.compile(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["BertModel"]
    assert_close(loaded.state_dict(), model.state_dict())


def test_a_diffusion_transformer_is_one_graph_over_resolutions():
    # At `sample_size` itself the model takes another branch, with its stored positions.
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=4, num_layers=1, in_channels=4, sample_size=32, patch_size=2
    ).eval()
    fast, steps = lw.compile(model, fullgraph=True, dynamic=True), torch.tensor([1, 2])
    for size in ((8, 8), (4, 16), (12, 12)):
        image = torch.randn(2, 4, *size)
        assert_close(fast(image, steps, steps).sample, model(image, steps, steps).sample)
    assert is_one_graph_with_an_entry(fast)


def test_a_unet_is_one_graph_over_resolutions():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(4, 8),
        norm_num_groups=2,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        cross_attention_dim=8,
        attention_head_dim=2,
    ).eval()
    fast, steps, text = lw.compile(model, fullgraph=True, dynamic=True), torch.tensor([1, 2]), torch.randn(2, 5, 8)
    for size in ((8, 8), (4, 12), (16, 6)):
        image = torch.randn(2, 4, *size)
        assert_close(fast(image, steps, text).sample, model(image, steps, text).sample)
    assert is_one_graph_with_an_entry(fast)
