import functools
import math
import random

import pytest
import torch

from tests.targets.cpu.kernels.checks import assert_close, check_convolution, convolve, scrambled
from tests.targets.cpu.kernels.harness import guarded, operand

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

CASES = {
    "pointwise": ((2, 40, 14, 14), (50, 40, 1, 1), {}),
    "pointwise on small planes": ((3, 130, 7, 7), (21, 130, 1, 1), {}),
    "pointwise on one pixel": ((5, 70, 1, 1), (33, 70, 1, 1), {}),
    "pointwise with a stride": ((1, 70, 28, 27), (20, 70, 1, 1), {"stride": 2}),
    "pointwise with padding": ((1, 9, 6, 6), (4, 9, 1, 1), {"padding": 2}),
    "stem": ((1, 3, 61, 70), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "small patches": ((2, 3, 20, 150), (24, 3, 4, 4), {"stride": 4, "padding": 1}),
    "patches": ((2, 3, 48, 64), (24, 3, 16, 16), {"stride": 16}),
    "odd patches": ((2, 3, 30, 75), (130, 3, 14, 14), {"stride": (7, 14), "padding": (2, 0)}),
    "overlapping frames": ((2, 1, 1203), (21, 1, 10), {"stride": 5}),
    "few channels": ((2, 4, 33, 150), (72, 4, 3, 2), {"stride": (1, 3), "padding": (5, -1), "dilation": (2, 4)}),
    "few channels and many filters": ((1, 1, 19, 9), (128, 1, 3, 3), {"padding": 1}),
    "3x3 with a stride": ((2, 33, 15, 15), (19, 33, 3, 3), {"stride": 2, "padding": 1}),
    "3x3 on a small plane": ((1, 64, 7, 7), (40, 64, 3, 3), {"padding": 1}),
    "deeper than a block": ((1, 700, 17, 15), (9, 700, 3, 3), {"padding": 1, "stride": 2}),
    "dilated": ((1, 8, 20, 37), (18, 8, 3, 3), {"padding": 2, "dilation": (2, 3)}),
    "grouped": ((2, 24, 9, 20), (51, 8, 3, 3), {"padding": 1, "groups": 3}),
    "cropped": ((1, 5, 12, 40), (17, 5, 3, 2), {"padding": (-2, -3)}),
    "1-d": ((2, 20, 301), (30, 20, 5), {"padding": 2}),
    "1-d with a long window": ((1, 2, 9300), (3, 2, 9000), {"stride": 5}),
    "long windows": ((27, 6, 14, 19), (10, 3, 7, 18), {"padding": 1, "dilation": (2, 1), "groups": 2}),
    "long windows with a stride": ((5, 2, 3, 700), (7, 2, 1, 690), {"padding": (0, 2), "stride": 3}),
    "3-d": ((2, 4, 6, 7, 19), (5, 4, 3, 3, 3), {"padding": 1, "stride": (2, 1, 1)}),
    "depthwise": ((2, 10, 30, 37), (10, 1, 3, 3), {"padding": 1, "groups": 10}),
    "depthwise with a stride": ((1, 7, 29, 70), (7, 1, 5, 5), {"padding": 2, "stride": 2, "groups": 7}),
    "depthwise on small planes": ((3, 45, 7, 7), (45, 1, 7, 7), {"padding": 3, "groups": 45}),
    "depthwise with a multiplier": ((1, 4, 11, 11), (12, 1, 3, 3), {"dilation": 2, "stride": 3, "groups": 4}),
    "depthwise on a large plane": ((1, 2, 300, 310), (2, 1, 3, 3), {"padding": (1, -1), "groups": 2}),
    "depthwise 1-d": ((2, 6, 70001), (6, 1, 4), {"padding": 3, "groups": 6}),
    "depthwise 3-d": ((1, 3, 5, 6, 20), (3, 1, 3, 3, 3), {"padding": 1, "groups": 3}),
    "direct": ((2, 19, 30, 37), (3, 19, 3, 3), {"padding": 1}),
    "direct in groups": ((2, 24, 9, 20), (18, 8, 3, 3), {"padding": 2, "dilation": (2, 3), "groups": 3}),
    "direct on wide rows": ((1, 9, 14, 301), (16, 9, 7, 7), {"padding": (3, -2)}),
    "direct on a column": ((1, 5, 900, 1), (6, 5, 5, 1), {"padding": (2, 0)}),
    "direct in wide padding": ((1, 3, 2, 3), (4, 3, 2, 3), {"padding": (20, 300)}),
    "direct 1-d": ((2, 10, 4001), (5, 10, 49), {"padding": 7}),
    "too dilated to be direct": ((1, 3, 70, 70), (4, 3, 3, 3), {"padding": 30, "dilation": 30}),
    "winograd": ((1, 48, 28, 28), (50, 48, 3, 3), {"padding": 1}),
    "winograd on odd sizes": ((3, 37, 13, 22), (43, 37, 3, 3), {"padding": (0, 2)}),
    "winograd on wide rows": ((1, 32, 9, 301), (32, 32, 3, 3), {"padding": (1, -1)}),
    "winograd on many channels": ((1, 530, 14, 14), (70, 530, 3, 3), {"padding": 1}),
    "winograd on few tiles": ((1, 150, 7, 8), (75, 150, 3, 3), {"padding": 1}),
    "winograd on three tiles": ((3, 128, 4, 4), (128, 128, 3, 3), {"padding": 1}),
    "winograd in groups": ((2, 64, 16, 16), (64, 32, 3, 3), {"padding": 1, "groups": 2}),
}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("name", CASES)
def test_shapes(kernels, name):
    image, weight, settings = CASES[name]
    check_convolution(kernels, torch.randn(image), torch.randn(weight), **settings)


@pytest.mark.parametrize("name", ["pointwise", "stem", "deeper than a block", "3-d", "depthwise", "direct", "winograd"])
def test_channels_last(kernels, name):
    image, weight, settings = CASES[name]
    check_convolution(kernels, channels_last(torch.randn(image)), channels_last(torch.randn(weight)), **settings)


@pytest.mark.parametrize(
    "name",
    ["pointwise", "stem", "few channels", "odd patches", "grouped", "depthwise 3-d", "direct", "winograd on wide rows"],
)
def test_a_result_with_its_channels_last(kernels, name):
    image, weight, settings = CASES[name]
    check_convolution(kernels, torch.randn(image), torch.randn(weight), channels_last=True, **settings)


@pytest.mark.parametrize(
    "name", ["pointwise", "pointwise on one pixel", "pointwise with a stride", "pointwise with padding", "winograd"]
)
def test_channels_last_on_both_sides(kernels, name):
    image, weight, settings = CASES[name]
    check_convolution(kernels, channels_last(torch.randn(image)), torch.randn(weight), channels_last=True, **settings)


def test_depthwise_with_channels_last_on_both_sides(kernels):
    generator = random.Random(0)
    for channels in [3, 16, 17, 40, 150, 515] * 5:
        axes = generator.randint(1, 3)
        window, stride, dilation = ([generator.randint(1, most) for _ in range(axes)] for most in (9 - 2 * axes, 3, 2))
        padding = [generator.randint(-1, 3) for _ in range(axes)]
        size = [(w - 1) * d + 2 + generator.randint(1, 40 // axes**2) for w, d in zip(window, dilation, strict=True)]
        image = channels_last(torch.randn(generator.randint(1, 3), channels, *size))
        weight = scrambled([channels, 1, *window], generator, generator.choice(FLOATS))
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": channels}
        check_convolution(kernels, image, weight, channels_last=True, **settings)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("name", ["pointwise", "stem", "depthwise with a stride", "direct", "winograd on odd sizes"])
def test_half_types(kernels, name, dtype):
    image, weight, settings = CASES[name]
    check_convolution(kernels, torch.randn(image).to(dtype), torch.randn(weight).to(dtype), **settings)


def test_few_filters_in_any_geometry(kernels):
    generator = random.Random(0)
    for _ in range(40):
        window, dilation, padding = ([generator.randint(*limits) for _ in "yx"] for limits in ((1, 7), (1, 3), (-1, 9)))
        extra = generator.choice([(3, 3), (40, 40), (9, 300), (200, 9)])
        size = [(w - 1) * d + 2 + generator.randint(1, e) for w, d, e in zip(window, dilation, extra, strict=True)]
        groups, inputs, outputs = generator.randint(1, 3), generator.choice([2, 8, 11]), generator.randint(1, 16)
        image, weight = torch.randn(2, groups * inputs, *size), torch.randn(groups * outputs, inputs, *window)
        check_convolution(kernels, image, weight, padding=padding, dilation=dilation, groups=groups)


def test_any_geometry_strides_and_types(kernels):
    generator = random.Random(0)
    for _ in range(80):
        axes, groups = generator.randint(1, 3), generator.choice([1, 1, 2, 3])
        window, stride, dilation = ([generator.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
        padding = [generator.randint(-1, 3) for _ in range(axes)]
        size = [(w - 1) * d + 2 + generator.randint(1, 40 // axes**2) for w, d in zip(window, dilation, strict=True)]
        inputs, outputs = generator.choice([1, 1, 3, 18]), generator.choice([1, 2, 11])
        image = scrambled([generator.randint(1, 3), groups * inputs, *size], generator, generator.choice(FLOATS))
        weight = scrambled([groups * outputs, inputs, *window], generator, generator.choice(FLOATS))
        check_convolution(kernels, image, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize("name", ["pointwise", "stem", "depthwise", "direct", "winograd"])
@pytest.mark.parametrize("axis", [1, 3, 4])
def test_negative_strides(kernels, name, axis):
    image, weight, settings = CASES[name]
    image, weight = guarded(torch.randn(image)), guarded(torch.randn(weight))
    expected = convolve(image.flip(max(axis - 1, 1)), weight.flip(max(axis - 1, 1)), **settings)
    output = torch.empty(expected.shape)
    problem = kernels.describe_convolution(image, weight, output, **settings)
    problem.input, problem.weight = (operand(tensor[:, :, None], reverse=axis) for tensor in (image, weight))
    kernels.run([problem], 2)
    assert_close(output, expected)


@pytest.mark.parametrize("name", ["pointwise", "stem", "depthwise", "direct", "winograd", "winograd on odd sizes"])
def test_nan_and_infinity_reach_only_their_windows(kernels, name):
    image, weight, settings = CASES[name]
    image, weight = torch.randn(image), torch.randn(weight)
    image[0, 0, 0, 0], image[0, 1, 5, -1], image[-1, -1, -1, 6] = math.nan, math.inf, -math.inf
    check_convolution(kernels, image, weight, **settings)


def test_an_infinite_weight_reaches_only_its_channel(kernels):
    weight = torch.randn(40, 48, 3, 3)
    weight[17, 5, 1, 1] = math.inf
    check_convolution(kernels, torch.randn(1, 48, 18, 18), weight)


def test_large_values_do_not_overflow_on_the_way(kernels):
    check_convolution(kernels, torch.rand(1, 48, 18, 18) * 3e38, torch.randn(40, 48, 3, 3) * 1e-4)


def test_empty_sizes(kernels):
    check_convolution(kernels, torch.randn(0, 3, 5, 5), torch.randn(4, 3, 3, 3))
    for image, weight in [((2, 0, 5, 5), (4, 0, 3, 3)), ((2, 3, 0, 5), (4, 3, 1, 3)), ((2, 1, 0, 5), (1, 1, 1, 3))]:
        image, weight = torch.randn(image), torch.randn(weight)
        output = torch.ones(2, weight.shape[0], image.shape[2] + 3 - weight.shape[2], 5)
        kernels.run([kernels.describe_convolution(image, weight, output, padding=1)], 2)
        assert not output.any()


@pytest.mark.parametrize("name", ["3x3 with a stride", "winograd"])
def test_equal_inputs_give_equal_bits(kernels, name):
    image, weight, settings = CASES[name]
    image, weight = torch.randn(image), torch.randn(weight)
    outputs = [torch.empty(convolve(image, weight, **settings).shape) for _ in range(8)]
    kernels.run([kernels.describe_convolution(image, weight, output, **settings) for output in outputs], 3)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def _outlier(image, weight, size):
    image[0, 5, 9, 10] = size


def _one_pixel(image, weight):
    image.zero_()[..., 9, 9] = 1


def _dark_corner(image, weight):
    image[..., :4, :4] *= 1e-4


def _filters_that_copy(image, weight):
    weight[7:9].zero_()[:, 40, 1, 1] = 1


def _outlier_that_meets_zeros(image, weight):
    weight *= torch.eye(3)[1].outer(torch.eye(3)[1])
    image[0, :, 3, 3] = 1e6


def _outlier_for_one_filter(image, weight):
    weight[1:, 5] = 0
    image[0, 5, 9, 10] = 1e5


UNEVEN = {
    **{f"outlier of {size:g}": functools.partial(_outlier, size=size) for size in (1e2, 1e3, 1e4, 1e6, 1e12)},
    **{one.__name__: one for one in (_one_pixel, _dark_corner, _filters_that_copy)},
    **{one.__name__: one for one in (_outlier_that_meets_zeros, _outlier_for_one_filter)},
}


@pytest.mark.parametrize("name", UNEVEN)
def test_an_output_depends_on_its_own_window(kernels, name):
    torch.manual_seed(0)
    image, weight = torch.randn(1, 48, 28, 28), torch.randn(50, 48, 3, 3)
    UNEVEN[name](image, weight)
    output = torch.empty(1, 50, 28, 28)
    kernels.run([kernels.describe_convolution(image, weight, output, padding=1)], 2)
    error = (output - convolve(image, weight, padding=1)).abs()
    assert (error <= 1e-5 * convolve(image.abs(), weight.abs(), padding=1)).all()


@pytest.mark.parametrize("first_filter_is_long", [False, True])
@pytest.mark.parametrize("step", [1, 1 / 16])
def test_sums_of_short_numbers_are_exact(kernels, step, first_filter_is_long):
    image, weight = torch.randint(-9, 10, (1, 48, 28, 28)).float(), torch.randint(-99, 100, (50, 48, 3, 3)) * step * 1.0
    weight[0] = torch.randn(48, 3, 3) if first_filter_is_long else weight[0]
    output = torch.empty(1, 50, 28, 28)
    kernels.run([kernels.describe_convolution(image, weight, output, padding=1)], 2)
    assert output[:, 1:].equal(convolve(image, weight, padding=1).float()[:, 1:])
