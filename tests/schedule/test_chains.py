"""Products that run a band of rows at a time. The sizes are large enough for bands on one to three threads."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from tests.agreement import assert_agrees

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _without_gradients():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def bottleneck(inner=72, window=3, **settings):
    depthwise = nn.Conv2d(inner, inner, window, groups=inner, **settings)
    layers = nn.Conv2d(16, inner, 1), nn.BatchNorm2d(inner), nn.ReLU6(), depthwise, nn.BatchNorm2d(inner), nn.SiLU()
    return nn.Sequential(*layers, nn.Conv2d(inner, 16, 1)).eval()


def image(*sizes):
    return torch.randn(sizes[0], 16, *sizes[1:]).contiguous(memory_format=torch.channels_last)


def mlp():
    return nn.Sequential(nn.Linear(40, 200), nn.GELU(), nn.Linear(200, 40))


def links(compiled):
    return lw.explain(compiled).source.count("].matmul.rows"), lw.explain(compiled).source.count("].is_convolution")


def check(function, *inputs, **options):
    compiled = assert_agrees(function, inputs, **CLOSE, **options)
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        torch.testing.assert_close(first := compiled(*inputs), function(*inputs), equal_nan=True, **CLOSE)
        torch.testing.assert_close(compiled(*inputs), first, equal_nan=True, rtol=0, atol=0)
    return compiled


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ((1, 97, 75), {"padding": 1}),
        ((3, 61, 50), {"window": 5, "stride": 2, "padding": 2}),
        ((2, 90, 41), {"dilation": 4, "padding": (4, 0)}),
        ((1, 40, 400), {"padding": (9, 1)}),
        ((2, 150, 60), {"window": 2, "stride": (5, 1)}),
    ],
    ids=["usual", "strided", "dilated", "bands of nothing but padding", "lines that no window reads"],
)
def test_a_bottleneck(sizes, settings):
    x = image(*sizes)
    x[0, 3, 20, 20] = math.nan
    assert links(check(bottleneck(**settings), x)) == (2, 1)


def test_a_first_layer_and_a_second_window():
    stem = nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.ReLU(), nn.Conv2d(32, 16, 1)
    network = nn.Sequential(*stem, bottleneck(stride=2, padding=1), nn.AdaptiveAvgPool2d(1))
    assert links(check(network, torch.randn(2, 3, 161, 190))) == (3, 3)


@pytest.mark.parametrize("freeze", [False, True])
def test_an_mlp_with_a_residual(freeze):
    layers = mlp()
    compiled = lw.compile(function := lambda x: x + layers(x), freeze=freeze, dynamic=True)
    for rows in (1201, 2, 3000):
        torch.testing.assert_close(compiled(x := torch.randn(3, rows, 40)), function(x), **CLOSE)
    assert links(compiled) == (2, 0)


def test_a_block_that_adds_to_its_own_input():
    block, x = bottleneck(padding=1), image(1, 97, 75)
    assert_agrees(lambda x: x.add_(block(x)), (x,), **CLOSE)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: ((hidden := F.relu(x @ a)) @ b, hidden.sum(0) / 100),
        lambda x, a, b: F.relu(x @ a + x[:, :1]) @ b,
        lambda x, a, b: F.relu(x @ a).view(-1, 100) @ b[:100],
        lambda x, a, b: F.relu(x @ a)[1:] @ b,
        lambda x, a, b: (hidden := F.relu(x @ a)) @ (b @ a) + hidden,
    ],
    ids=["read twice", "a term for each row", "other rows", "from a later row", "read by the epilogue"],
)
def test_what_cannot_pass_in_bands(function):
    inputs = torch.randn(4000, 40), torch.randn(40, 200) / 6, torch.randn(200, 40) / 14
    assert links(check(function, *inputs)) == (0, 0)
