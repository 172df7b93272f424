"""Convolutions with their channels last, among all that may read or make their images."""

import random

import pytest
import torch
import torch.nn.functional as F

import lampwork as lw
from tests.agreement import assert_agrees

CHANNELS = 24
DEPTHWISE, DENSE = torch.randn(CHANNELS, 1, 3, 3) / 3, torch.randn(CHANNELS, CHANNELS, 3, 3) / 15
POINTWISE, BIAS = torch.randn(CHANNELS, CHANNELS, 1, 1) / 5, torch.randn(CHANNELS)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def depthwise(x):
    return F.conv2d(x, DEPTHWISE, BIAS, padding=1, groups=CHANNELS)


def pointwise(x):
    return F.conv2d(x, POINTWISE, BIAS)


def with_a_write(x):
    x = x * 2
    x[:, 4:9, 1:].add_(1)
    return x


def over_channels(function):
    return lambda x: function(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


KEEPING = {
    "residual": lambda x: x + depthwise(x).relu(),
    "pointwise": pointwise,
    "dense": lambda x: F.conv2d(x, DENSE, padding=1),
    "strided": lambda x: F.conv2d(x, DENSE, stride=2, padding=2),
    "batch norm": lambda x: F.batch_norm(x, BIAS, BIAS.abs() + 1),
    "squeeze and excite": lambda x: x * pointwise(x.mean((2, 3), keepdim=True)).sigmoid(),
    "layer norm": over_channels(lambda x: F.layer_norm(x, (CHANNELS,))),
    "linear": over_channels(lambda x: F.linear(x, POINTWISE[:, :, 0, 0])),
    "pooling": lambda x: F.max_pool2d(x, 3, 1, 1),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2)[:, :, 3:-3, 2:-2],
    "reflection": lambda x: F.pad(x, (1, 1, 1, 0), mode="reflect"),
    "halves": lambda x: torch.cat([x[:, 12:].tanh(), x[:, :12]], 1),
    "write": with_a_write,
    "transpose": lambda x: x.mT.sin(),
}
SPREADING = {
    "group norm": lambda x: F.group_norm(x, 4),
    "shuffle": lambda x: F.channel_shuffle(x, 2),
    "scan": lambda x: x.cumsum(-1) / 4,
    "sort": lambda x: x.sort(1).values,
    "chosen channels": lambda x: x[:, BIAS.argsort()],
}
STEPS = KEEPING | SPREADING


def around(*steps):
    def network(x):
        x = depthwise(pointwise(x))
        for step in steps:
            x = step(x)
        return pointwise(depthwise(x))

    return network


def convolutions_with_channels_last(compiled):
    source = lw.explain(compiled).source
    return source.count(".channels_last = true"), source.count(".channels_last = false")


@pytest.mark.parametrize("name", STEPS)
def test_the_layout_lasts_through_whatever_keeps_the_channels_together(name):
    compiled = assert_agrees(around(STEPS[name]), (torch.randn(2, CHANNELS, 9, 11),), **CLOSE)
    _, channels_first = convolutions_with_channels_last(compiled)
    of_the_result_or_one_pixel = 1 + (name == "squeeze and excite")
    assert (channels_first <= of_the_result_or_one_pixel) == (name in KEEPING)


def test_a_network_with_no_depthwise_convolution_keeps_its_channels_first():
    compiled = assert_agrees(lambda x: pointwise(pointwise(x).relu()), (torch.randn(2, CHANNELS, 9, 11),), **CLOSE)
    assert convolutions_with_channels_last(compiled) == (0, 2)


def test_a_result_that_torch_wants_channels_last_is_made_so():
    image = torch.randn(2, CHANNELS, 9, 11).contiguous(memory_format=torch.channels_last)
    compiled = assert_agrees(lambda x: F.conv2d(x, DENSE).relu(), (image,), **CLOSE)
    assert convolutions_with_channels_last(compiled) == (1, 0)


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 80))])
def test_random_networks(seed):
    generator = random.Random(seed)
    network = around(*generator.choices([*STEPS.values(), depthwise], k=4))
    layout = generator.choice([torch.contiguous_format, torch.channels_last])
    shapes = [(generator.randint(1, 3), CHANNELS, generator.randint(8, 20), generator.randint(8, 20)) for _ in range(2)]
    options = generator.choice([{}, {"dynamic": True}, {"freeze": True}])
    calls = [(torch.randn(shape).contiguous(memory_format=layout),) for shape in shapes]
    assert_agrees(network, *calls, **options, **CLOSE)


@pytest.mark.parametrize("name", ["halves", "group norm"])
def test_dynamic_sizes_keep_the_layout_of_a_result(name):
    image = torch.randn(2, CHANNELS, 9, 11).contiguous(memory_format=torch.channels_last)
    assert_agrees(STEPS[name], (image,), dynamic=True, **CLOSE)


def test_gradients():
    network, image = around(KEEPING["residual"]), torch.randn(2, CHANNELS, 9, 11, requires_grad=True)
    ours, eagers = (torch.autograd.grad(f(image).square().sum(), image) for f in (lw.compile(network), network))
    torch.testing.assert_close(ours, eagers, **CLOSE)
