"""Tensor subclasses that wrap plain tensors."""

import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import lampwork as lw

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize(
    "name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "IntxWeightOnlyConfig"]
)
def test_torchaos_weights(name, packaged):
    import torchao.quantization as ao

    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 64, bias=False)).eval()
    ao.quantize_(model, getattr(ao, name)())
    fast = lw.compile(model, dynamic=True, fullgraph=True, strict=True)
    package = packaged(model, (randn(4, 128),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for x in (randn(4, 128), randn(37, 128)):
        assert_close([fast(x), package(x)], [model(x)] * 2, atol=1e-3, rtol=1e-3)
    assert (lw.explain(fast).graphs, package.needs_torch) == (1, False)
    assert ("LW_INT8" in lw.explain(fast).source or "LW_PLAIN_INT8" in lw.explain(fast).source) == name.startswith(
        "Int8"
    )


def test_a_wrapper_that_is_given_written_and_returned():
    def function(pair, x):
        pair.add_(1)
        first, second = (pair.t() @ x).chunk(2)
        return first * second, x + 1

    fast, x = lw.compile(function, fullgraph=True, strict=True), randn(3, 5)
    pairs = [TwoTensor(torch.arange(12.0).view(3, 4), torch.ones(3, 4)) for _ in range(2)]
    (actual, plain), (expected, _) = fast(pairs[0], x), function(pairs[1], x)
    assert type(actual) is TwoTensor
    assert_close((actual.a, actual.b, pairs[0].a, plain), (expected.a, expected.b, pairs[1].a, x + 1))


def test_a_wrapper_that_needs_gradients_costs_only_its_operators():
    def function(pair, x):
        return pair * x.sin().cumsum(0)

    with torch.enable_grad():
        pair, x = TwoTensor(randn(3), randn(3)).requires_grad_(), randn(3)
        fast = lw.compile(function)
        (gradient,) = torch.autograd.grad(fast(pair, x).sum(), pair)
    assert_close(gradient.a, x.sin().cumsum(0))
    assert lw.explain(fast).fallback_ops == ["mul"]
