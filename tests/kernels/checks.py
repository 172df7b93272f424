"""Runs a kernel on one, two and three threads, between guard pages, and compares it with torch in float64."""

import math

import torch
import torch.nn.functional as F

from tests.kernels.harness import guarded

RUNS = ((1, "end"), (2, "start"), (3, "end"))  # threads, and the side of each operand that a guard page touches
TOLERANCE = 1e-5  # of the largest finite result


def assert_close(actual, expected, tolerance=TOLERANCE):
    finite = expected[expected.isfinite()]
    scale = float(finite.abs().max()) if finite.numel() else 0.0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def check_tiled(kernels, describe, operands, expected, **settings):
    for threads, side in RUNS:
        placed = [guarded(tensor, side) for tensor in operands]
        output = guarded(torch.full(expected.shape, 12345.0), side)
        deliveries = torch.zeros(expected.shape, dtype=torch.int32)
        kernels.run([describe(*placed, output, deliveries, **settings)], threads)
        assert (deliveries == 1).all()
        assert_close(output, expected)


def check_matmul(kernels, left, right):
    check_tiled(kernels, kernels.describe_matmul, (left, right), left.double() @ right.double())


def convolve(image, weight, stride=1, padding=0, dilation=1, groups=1):
    axes = image.dim() - 2
    sides = [side for side in reversed([padding] * axes if isinstance(padding, int) else padding) for _ in range(2)]
    return getattr(F, f"conv{axes}d")(F.pad(image.double(), sides), weight.double(), None, stride, 0, dilation, groups)


def check_convolution(kernels, image, weight, **settings):
    expected = convolve(image, weight, **settings)
    check_tiled(kernels, kernels.describe_convolution, (image, weight), expected, **settings)


def attend(query, key, value, mask=None, causal=False, scale=None):
    """The output and the log-sum-exp, in the kernel's layouts."""
    key, value = (tensor.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.double() @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask.double())
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf)
    blind = (scores == -math.inf).all(-1)
    output = (scores.softmax(-1) @ value).masked_fill(blind[..., None], 0)
    return output.transpose(1, 2), scores.logsumexp(-1).masked_fill(blind, 0).transpose(1, 2)


def check_attention(kernels, query, key, value, mask=None, **settings):
    expected, expected_log = attend(query, key, value, mask, **settings)
    rounding = 0 if query.dtype == torch.float32 else torch.finfo(query.dtype).eps / 2
    for threads, side in RUNS:
        placed = [guarded(tensor, side) for tensor in (query, key, value)]
        placed_mask = None if mask is None else guarded(mask, side)
        output = guarded(torch.full(expected.shape, 12345.0, dtype=query.dtype), side)
        log_sum_exp = guarded(torch.full(expected_log.shape, 12345.0), side)
        kernels.run([kernels.describe_attention(*placed, output, log_sum_exp, placed_mask, **settings)], threads)
        assert_close(output, expected, TOLERANCE + rounding)
        assert_close(log_sum_exp, expected_log)


def scrambled(shape, generator, dtype=torch.float32):
    """Random values, with the axes in a random order in memory and perhaps gaps between them."""
    order = generator.sample(range(len(shape)), len(shape))
    steps = [generator.choice([1, 1, 1, 2]) for _ in shape]
    base = torch.randn([shape[axis] * step for axis, step in zip(order, steps, strict=True)]).to(dtype)
    return base[tuple(slice(None, None, step) for step in steps)].permute([order.index(i) for i in range(len(shape))])
