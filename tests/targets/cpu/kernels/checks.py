"""Runs a kernel on one, two and three threads, between guard pages, and compares it with torch in float64."""

import torch
import torch.nn.functional as F

from lampwork.attn.backends import native
from lampwork.attn.problem import Problem, Upstream
from tests.attn import oracle
from tests.targets.cpu.kernels.harness import guarded

RUNS = ((1, "end"), (2, "start"), (3, "end"))  # threads, and the side of each operand that a guard page touches
TOLERANCE = 1e-5  # of the largest finite result


def assert_close(actual, expected, tolerance=TOLERANCE, least_scale=0):
    finite = expected[expected.isfinite()]
    scale = max(float(finite.abs().max()) if finite.numel() else 0.0, least_scale)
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


def check_convolution(kernels, image, weight, channels_last=False, **settings):
    expected = convolve(image, weight, **settings).movedim(1, -1 if channels_last else 1)
    settings["channels_last"] = channels_last
    check_tiled(kernels, kernels.describe_convolution, (image, weight), expected, **settings)


def as_problem(query, key, value, mask=None, causal=False, window=(-1, -1), varlen=None, grid=None, **options):
    """From the options of `lw.attention`. A `grid` has the sizes and options of `oracle.neighbors`, each by axis."""
    if varlen is not None:
        options |= {"query_offsets": varlen.query_offsets}
        options |= {} if "block_table" in options else {"key_offsets": varlen.key_offsets}
    mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    grid = [number for axis in zip(*grid or (), strict=True) for number in axis]
    return Problem(query, key, value, mask, causal=causal or "none", window=window, grid=grid, **options)


def expect_attention(query, key, value, grid=None, **options):
    if grid is None:
        return oracle.attention(query, key, value, **options)
    return oracle.weigh(query, key, value, oracle.neighbors(*grid), **options)


def placed_problem(problem, side):
    def place(problem):
        return Problem(*(guarded(x.detach(), side) if isinstance(x, torch.Tensor) else x for x in problem))

    return place(native.prepared(place(problem)))


def rounding_of(dtype):
    return 0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2


def check_attention(kernels, query, key, value, mask=None, **options):
    """On [batch, tokens, heads, dim]."""
    expected = expect_attention(query, key, value, mask=mask, **options)
    for threads, side in RUNS:
        problem = placed_problem(as_problem(query, key, value, mask, **options), side)
        output, lse = (guarded(x.fill_(12345), side) for x in problem.empty_results())
        kernels.run([native.describe(problem, output, lse)], threads)
        assert_close(output, expected[0], TOLERANCE + rounding_of(query.dtype))
        assert_close(lse, expected[1])


def check_attention_gradients(kernels, query, key, value, mask=None, **options):
    to_mask = mask is not None and mask.is_floating_point()
    full_mask = [mask.expand(len(query), query.shape[2], query.shape[1], key.shape[1])] if to_mask else []
    inputs = [x.double().requires_grad_() for x in (query, key, value, *full_mask)]
    results = expect_attention(*inputs[:3], mask=inputs[3] if to_mask else mask, **options)
    grads = torch.randn(results[0].shape[::-1]).to(query.dtype).permute(3, 2, 1, 0), torch.randn(results[1].shape)
    expected = torch.autograd.grad(results, inputs, [grad.double() for grad in grads])
    for threads, side in RUNS:
        problem = placed_problem(as_problem(query, key, value, mask, **options), side)
        output, lse = (guarded(x, side) for x in problem.empty_results())
        kernels.run([native.describe(problem, output, lse)], threads)
        upstream = Upstream(output, lse, *(guarded(grad, side) for grad in grads), to_mask)
        found = [guarded(torch.full(x.shape, 12345.0), side) for x in inputs]
        kernels.run([native.describe_backward(upstream, problem, found)], threads)
        for got, wanted in zip(found, expected, strict=True):
            # The kernel sums a row of the output as it was rounded, and the terms of a gradient may nearly cancel.
            assert_close(got, wanted, TOLERANCE + rounding_of(query.dtype) * value.shape[3] ** 0.5, least_scale=1)


def scrambled(shape, generator, dtype=torch.float32):
    """Random values, with the axes in a random order in memory and perhaps gaps between them."""
    order = generator.sample(range(len(shape)), len(shape))
    steps = [generator.choice([1, 1, 1, 2]) for _ in shape]
    base = torch.randn([shape[axis] * step for axis, step in zip(order, steps, strict=True)]).to(dtype)
    return base[tuple(slice(None, None, step) for step in steps)].permute([order.index(i) for i in range(len(shape))])
