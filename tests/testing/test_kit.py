"""The kit passes on real architectures, and each of its tests fails on a model that has its fault."""

import diffusers
import pytest
import torch
import transformers
from torch import nn

from lampwork.testing import CompileTests

SHAPES = [(8, 8), (8, 12), (12, 16)]


class TestDiT(CompileTests):
    model_class = diffusers.DiTTransformer2DModel
    different_shapes_for_compilation = [(8, 8), (12, 12), (16, 16)]

    def get_init_dict(self):
        return {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 4}

    def get_dummy_inputs(self, height=4, width=4):
        return torch.randn(2, 4, height, width), torch.tensor([10, 10]), torch.tensor([1, 2])


class TestFlux(CompileTests):
    model_class = diffusers.FluxTransformer2DModel
    different_shapes_for_compilation = [(4, 4), (4, 8), (8, 8)]

    def get_init_dict(self):
        heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
        texts = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
        return {"in_channels": 4, "num_layers": 1, "num_single_layers": 2, **heads, **texts}

    def get_dummy_inputs(self, height=4, width=4):
        return {
            "hidden_states": torch.randn(1, height * width, 4),
            "encoder_hidden_states": torch.randn(1, 6, 32),
            "pooled_projections": torch.randn(1, 32),
            "img_ids": torch.randn(height * width, 3),
            "txt_ids": torch.randn(6, 3),
            "timestep": torch.rand(1),
        }


class TestUNet(CompileTests):
    model_class = diffusers.UNet2DConditionModel
    different_shapes_for_compilation = SHAPES
    recompile_limit = 2

    def get_init_dict(self):
        return {
            "block_out_channels": (8, 16),
            "norm_num_groups": 4,
            "layers_per_block": 1,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 8,
            "attention_head_dim": 2,
        }

    def get_dummy_inputs(self, height=8, width=8):
        return torch.randn(2, 4, height, width), torch.tensor([10, 10]), torch.randn(2, 5, 8)


class TestLlama(CompileTests):
    model_class = transformers.LlamaForCausalLM
    different_shapes_for_compilation = [(2, 5), (3, 9), (4, 17)]

    def get_init_dict(self):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        return {"config": transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes)}

    def get_dummy_inputs(self, height=2, width=7):
        return {"input_ids": torch.randint(64, (height, width))}


class Block(nn.Module):
    def __init__(self, activation="relu"):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), activation

    def forward(self, x):
        return getattr(torch, self.activation)(self.linear(x))


class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


class Branching(Sound):
    def forward(self, x):
        return self.blocks(x) if x.sum() > 0 else x


class Counting(Sound):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.blocks(x) * self.calls


class UnlikeBlocks(Sound):
    def __init__(self):
        super().__init__()
        self.blocks[1].activation = "tanh"


class KeepingAnAlias(Sound):
    def __init__(self):
        super().__init__()
        self.alias = self.blocks[1].linear.bias.data

    def forward(self, x):
        self.alias.add_(1)
        return self.blocks(x)


class LoopingOverRows(Sound):
    def forward(self, x):
        return sum(self.blocks(row) for row in x)


class Unnamed:
    def __init__(self, sample):
        self.sample = sample


class ReturningAnObject(Sound):
    def forward(self, x):
        return Unnamed(self.blocks(x))


def kit_for(model, **attributes):
    class Kit(CompileTests):
        model_class = model
        different_shapes_for_compilation = SHAPES

        def get_init_dict(self):
            return {}

        def get_dummy_inputs(self, height=2, width=3):
            return torch.randn(height, width, 4)

    return type("Kit", (Kit,), attributes)()


@pytest.mark.parametrize(
    ("model", "test", "message"),
    [
        (Branching, "test_compiles_to_one_graph", r"test_kit.py:\d+: Data-dependent"),
        (Counting, "test_compiles_to_one_graph", r"call 2.*self.calls changed from 0 to 1"),
        (UnlikeBlocks, "test_compiles_repeated_blocks", r"self.activation changed from 'relu' to 'tanh'"),
        (KeepingAnAlias, "test_compiles_under_group_offload", r"offloaded model differs from eager at call 1: result"),
        (LoopingOverRows, "test_compiles_once_for_different_shapes", r"dynamic sizes fails at call 3.*test_kit.py"),
        (ReturningAnObject, "test_exports_and_loads_as_forward", r"cannot be exported.*Unnamed"),
    ],
)
def test_each_test_finds_its_fault(model, test, message):
    getattr(kit_for(Sound), test)()
    with pytest.raises(AssertionError, match=message):
        getattr(kit_for(model), test)()


@pytest.mark.parametrize(
    ("kit", "test", "reason"),
    [
        (kit_for(Block), "test_compiles_repeated_blocks", "no repeated blocks"),
        (kit_for(Sound, supports_offload=False), "test_compiles_under_group_offload", "supports_offload"),
        (kit_for(Sound, different_shapes_for_compilation=None), "test_compiles_once_for_different_shapes", "not set"),
    ],
)
def test_a_missing_feature_is_skipped_with_a_reason(kit, test, reason):
    with pytest.raises(pytest.skip.Exception, match=reason):
        getattr(kit, test)()


def test_a_tolerance_of_zero_is_not_the_default(monkeypatch):
    monkeypatch.setattr(Block, "forward", lambda self, x: x + 1e-6 * torch.compiler.is_compiling())
    kit_for(Block).test_compiles_to_one_graph()
    with pytest.raises(AssertionError, match="differs from eager"):
        kit_for(Block, tolerance=0).test_compiles_to_one_graph()


def test_there_are_five_and_each_is_marked():
    tests = [test for name, test in vars(CompileTests).items() if name.startswith("test_")]
    assert [[mark.name for mark in test.pytestmark] for test in tests] == [["compile"]] * 5
