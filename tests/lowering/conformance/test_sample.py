"""A quick sample of `make conformance`: an operator or two of each family, each in one mode."""

import pytest
import torch

from tests.lowering.conformance import table, trials

NATIVE = """
    add floor_divide remainder pow clamp lerp where eq logaddexp nn.functional.gelu nn.functional.hardswish arange
    linspace cat roll flip nn.functional.pad.reflect constant_pad_nd tril index_select gather __getitem__ masked_select
    nonzero scatter_reduce.amax scatter_add index_put index_add masked_scatter slice_scatter sum argmax var_mean
    logsumexp linalg.vector_norm cumsum cummax sort topk log_softmax nn.functional.layer_norm nn.functional.batch_norm
    nn.functional.group_norm matmul addmm einsum nn.functional.conv3d nn.functional.conv_transpose2d
    nn.functional.max_pool2d nn.functional.avg_pool3d nn.functional.adaptive_avg_pool2d
    nn.functional.interpolate.bicubic nn.functional.interpolate.nearest nn.functional.cross_entropy
    nn.functional.scaled_dot_product_attention nn.functional.embedding
""".split()  # noqa: SIM905


def modes_of(name):
    info = trials.opinfos()[name]
    modes = [mode for mode in trials.MODES if getattr(torch, mode.dtype) in info.supported_dtypes("cpu")]
    return [
        m
        for m in modes
        if {"forward": True, "backward": info.supports_autograd, "in place": info.inplace_variant}[m.kind]
    ]


@pytest.mark.parametrize("name", NATIVE)
def test_operator(name):
    modes = modes_of(name)
    verdict = trials.run(name, modes[NATIVE.index(name) * 5 % len(modes)], count=3)
    assert verdict.failures == []
    assert verdict.agreed + verdict.rounding > 0


def test_a_wrong_lowering_is_caught(monkeypatch):
    monkeypatch.setitem(table.TABLE.lowerings, torch.ops.aten.tanh.default, lambda b, out, x: x.apply("tanh") * 1.0001)
    assert trials.run("tanh", trials.Mode("float32"), count=3).failures


def test_most_core_operators_are_native():
    core = table.core_operators()
    assert sum(map(table.is_native, core)) >= 0.9 * len(core) > 150
