"""Checkpoints of transformers, whose names and tensors that library converts as it loads them."""

import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import lampwork as lw

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
EXPERTS = 12
"""More than ten, so that their order as text is not their order as numbers."""
OPTIONS = {
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": EXPERTS},
    "qwen3_moe": {"num_key_value_heads": 2, "num_experts": EXPERTS, "moe_intermediate_size": 16},
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8},
}
TOKENS = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))
DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else [])]


def saved(model_type, folder, auto=transformers.AutoModelForCausalLM, **saving):
    """The model that was saved, and one of the class `auto` on the meta device."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **OPTIONS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder, **saving)
    with torch.device("meta"):
        return model, auto.from_config(config).eval()


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("model_type", OPTIONS)
def test_a_saved_model_opens_on_the_meta_device(model_type, where, tmp_path):
    model, hollow = saved(model_type, tmp_path, max_shard_size="50KB")
    before, tokens = sorted(tmp_path.iterdir()), TOKENS.to(where)
    lw.offload(hollow, directory=tmp_path, onload_device=where)
    assert_close(hollow.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)
    assert_close(hollow(tokens).logits, model.to(where)(tokens).logits)
    lw.onload(hollow)
    assert sorted(tmp_path.iterdir()) == before


def test_only_what_is_converted_is_written_again(tmp_path):
    lw.offload(hollow := saved("mixtral", tmp_path)[1], directory=tmp_path)
    written = {name for path in tmp_path.glob("*/*") for name in safetensors.torch.load_file(path)}
    assert written == {name for name in hollow.state_dict() if ".experts." in name} != set()


def test_a_checkpoint_with_the_models_present_names(tmp_path):
    model, hollow = saved("mixtral", tmp_path, save_original_format=False)
    assert_close(lw.offload(hollow, directory=tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert list(tmp_path.glob("*/*")) == []


def test_a_base_model_from_the_checkpoint_of_one_with_a_head(tmp_path):
    model, hollow = saved("mixtral", tmp_path, transformers.AutoModel)
    assert_close(lw.offload(hollow, directory=tmp_path)(TOKENS)[0], model.model(TOKENS)[0])


@pytest.mark.parametrize("compiler", [lw.compile, lw.compile_repeated_blocks])
def test_a_model_that_was_compiled_first(compiler, tmp_path):
    model, hollow = saved("mixtral", tmp_path)
    assert_close(lw.offload(compiler(hollow), directory=tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("lost", "fault"),
    [
        ("w1", "layers.1.mlp.experts.gate_up_proj cannot be made from"),
        ("w2", rf"layers.1.mlp.experts.down_proj is \({EXPERTS}, 32, 48\) in the model, but \({EXPERTS - 1}, "),
    ],
)
def test_a_missing_expert_changes_nothing(lost, fault, tmp_path):
    _, hollow = saved("mixtral", tmp_path)
    weights = safetensors.torch.load((path := tmp_path / "model.safetensors").read_bytes())
    del weights[f"model.layers.1.block_sparse_moe.experts.3.{lost}.weight"]
    safetensors.torch.save_file(weights, path)
    with pytest.raises(lw.OffloadError, match=fault):
        lw.offload(hollow, directory=tmp_path)
    assert all(tensor.is_meta for tensor in (*hollow.parameters(), *hollow.buffers()))
    assert list(tmp_path.glob("lampwork-*")) == []


def test_a_buffer_that_transformers_does_not_compute_is_refused(tmp_path):
    _, hollow = saved("llama", tmp_path)
    hollow.model.norm.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(lw.OffloadError, match="model.norm.table is on the meta device"):
        lw.offload(hollow, directory=tmp_path)
