"""Small models of well-known architectures, with random weights. The benchmarks run the real ones."""

import diffusers
import pytest
import torch
import transformers

import lampwork as lw
from benchmarks.measure import TOLERANCE, relative_error
from benchmarks.model_zoo import padded_tokens
from benchmarks.workloads import FirstOutput
from tests.versions import MASKED_BATCH_OF_ONE_RECOMPILES

SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}


def encoder():
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    calls = [padded_tokens(*shape, pad_id=0) for shape in ((1, 16), (3, 16), (3, 40), (7, 131))]
    return FirstOutput(model, "input_ids", "attention_mask"), calls


def decoder():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **SMALL))
    calls = [padded_tokens(*shape, pad_id=0, left=True) for shape in ((2, 9), (5, 33))]
    return FirstOutput(model, "input_ids", "attention_mask", use_cache=False), calls


def diffusion_transformer():
    model = diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=3,
        joint_attention_dim=20,
        caption_projection_dim=24,
        pooled_projection_dim=12,
    )
    rest = torch.randn(2, 7, 20), torch.randn(2, 12), torch.tensor([10.0, 500.0])
    calls = [(torch.randn(2, 4, *size), *rest) for size in ((8, 8), (12, 20), (16, 6))]
    names = "hidden_states", "encoder_hidden_states", "pooled_projections", "timestep"
    return FirstOutput(model, *names, return_dict=False), calls


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=20,
        attention_head_dim=2,
    )
    rest = torch.tensor([10, 500]), torch.randn(2, 7, 20)
    calls = [(torch.randn(2, 4, *size), *rest) for size in ((8, 8), (12, 20), (16, 6))]
    return FirstOutput(model, "sample", "timestep", "encoder_hidden_states", return_dict=False), calls


@pytest.mark.parametrize("build", [encoder, decoder, diffusion_transformer, unet])
@torch.no_grad()
def test_one_native_graph_serves_every_size(build):
    model, calls = build()
    fast = lw.compile(model, fullgraph=True, strict=True, dynamic=True)
    with lw.counters.expect(graphs=1 + (build is encoder and MASKED_BATCH_OF_ONE_RECOMPILES)):
        for call in calls:
            assert relative_error(fast(*call), model(*call)) < TOLERANCE
