"""Mixtures of experts, as transformers runs them."""

import copy
import math

import pytest
import torch
import transformers
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw
from tests.quantization.models import error

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def block():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=9, num_hidden_layers=1, num_local_experts=6, initializer_range=0.1, **sizes
    )
    return transformers.MixtralModel(config).layers[0].mlp.eval()


def test_one_graph_serves_every_routing(block):
    fast = lw.compile(block, dynamic=True, fullgraph=True, strict=True)
    for x in (torch.randn(2, 9, 64), torch.randn(3, 50, 64), torch.randn(2, 1, 64).expand(2, 2, 64).clone()):
        assert_close(fast(x), block(x), atol=1e-5, rtol=1e-4)
    assert (lw.explain(fast).graphs, lw.explain(fast).notes) == (1, [])


def test_only_the_experts_that_are_used_count(block):
    x = torch.randn(1, 1, 64)
    expected, used = block(x), block.gate(x[0])[2].flatten().tolist()
    block.experts.gate_up_proj[[one for one in range(6) if one not in used]] = math.nan
    fast = lw.compile(block, strict=True)
    assert_close(fast(x), expected)
    runs = lw.time_kernels(lambda: fast(x), repeats=1).kernels
    assert {one.shape[1] for one in runs if one.kernel.startswith("matmul")} == {1}


def test_torchs_operator_in_bfloat16():
    x, weights = torch.randn(11, 16).bfloat16(), torch.randn(3, 16, 32).bfloat16()
    fast, ends = lw.compile(torch._grouped_mm, strict=True, fullgraph=True), torch.tensor([4, 4, 11], dtype=torch.int32)
    assert_close(fast(x, weights, ends), torch.cat([x[:4] @ weights[0], x[4:] @ weights[2]]))


@pytest.mark.parametrize(("format", "most"), [("int8", 0.025), ("int4", 0.15)])
@pytest.mark.parametrize("in_place", [False, True])
def test_quantized(block, format, most, in_place, packaged):
    x, options = torch.randn(2, 9, 64), {} if in_place else {"quantize": format}
    model = lw.quantize(copy.deepcopy(block), format) if in_place else block
    fast = lw.compile(model, strict=True, **options)
    assert 1e-3 < error(fast(x), block(x)) < most
    formats = {one.name: one.format for one in lw.explain(fast).weights}
    assert formats["experts.gate_up_proj"] == format
    assert "lw_dequantize" not in lw.explain(fast).source

    package = packaged(model, (x,), dynamic_shapes=({1: Dim.DYNAMIC},), **options)
    assert not package.needs_torch
    assert_close(package(x), fast(x), atol=1e-2, rtol=0)
    block.experts.down_proj.mul_(2)
    package.load_weights({"experts.down_proj": block.experts.down_proj})
    assert error(package(x), block(x)) < most
