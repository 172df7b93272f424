import math
import random

import pytest
import torch

from tests.kernels.checks import check_attention, scrambled

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
few_and_many = pytest.mark.parametrize("queries", [1, 3, 37])


def operands(queries, keys, dim=32, value_dim=None, batch=1, heads=2, key_heads=None, dtype=torch.float32):
    """Laid out as a model's are, with the heads of a token side by side."""
    key_heads, value_dim = key_heads or heads, dim if value_dim is None else value_dim
    shapes = [(queries, heads, dim), (keys, key_heads, dim), (keys, key_heads, value_dim)]
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "dim"),
    [(1, 1, 1), (1, 300, 64), (5, 70, 20), (16, 16, 32), (32, 32, 64), (77, 77, 16), (250, 130, 40), (100, 333, 7)],
)
def test_shapes(kernels, queries, keys, dim, causal):
    check_attention(kernels, *operands(queries, keys, dim, batch=2), causal=causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_heads_that_many_queries_read(kernels, dtype):
    check_attention(kernels, *operands(400, 150, 24, 40, batch=2, heads=4, key_heads=2, dtype=dtype), causal=True)


@few_and_many
def test_keys_are_split_among_threads(kernels, queries):
    mask = torch.rand(queries, 1501) < 0.5
    mask[0, :800] = False
    mask[1:2] = False
    check_attention(kernels, *operands(queries, 1501, heads=1), mask)


@few_and_many
@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (20, 1)])
def test_grouped_heads(kernels, queries, heads, key_heads):
    mask = torch.randn(heads, queries, 90)
    check_attention(kernels, *operands(queries, 90, batch=2, heads=heads, key_heads=key_heads), mask)


@few_and_many
@pytest.mark.parametrize(("dim", "value_dim"), [(16, 80), (70, 3), (2100, 20), (20, 2100)])
def test_value_dim_unlike_dim(kernels, queries, dim, value_dim):
    check_attention(kernels, *operands(queries, 75, dim, value_dim), scale=0.7 / dim**0.5)


@few_and_many
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_half_types(kernels, queries, dtype):
    check_attention(kernels, *operands(queries, 600, 72, heads=1, dtype=dtype), torch.randn(queries, 600).to(dtype))


@few_and_many
@pytest.mark.parametrize("axes", ["bhqk", "bk", "qk", "hq", ""])
def test_broadcast_masks(kernels, queries, axes):
    shape = [size if axis in axes else 1 for axis, size in zip("bhqk", (2, 2, queries, 83), strict=True)]
    tensors = operands(queries, 83, batch=2)
    check_attention(kernels, *tensors, torch.rand(shape) < 0.7)
    check_attention(kernels, *tensors, torch.randn(shape), causal=True)


@few_and_many
def test_a_query_that_sees_nothing_gives_zeros(kernels, queries):
    mask = torch.zeros(queries, 150)
    mask[0] = -math.inf
    mask[1:, :140] = -math.inf
    check_attention(kernels, *operands(queries, 150), mask)


@few_and_many
def test_the_lowest_float_is_not_minus_infinity(kernels, queries):
    mask = torch.zeros(queries, 150)
    mask[0] = mask[1:, :100] = torch.finfo(torch.float32).min
    check_attention(kernels, *operands(queries, 150), mask)


@few_and_many
def test_scores_that_keep_growing(kernels, queries):
    query, _, value = operands(queries, 1200, dim=1, value_dim=8)
    check_attention(kernels, query.sign(), torch.arange(1200.0).expand(1, 2, 1200)[..., None], value, scale=0.5)


@few_and_many
def test_nan_stays_with_its_query_head_or_dimension(kernels, queries):
    query, key, value = operands(queries, 150, heads=4)
    query[0, 0, 0, 3], key[0, 1, 140, 0], value[0, 2, 70, 5] = math.nan, math.nan, math.nan
    check_attention(kernels, query, key, value)


def test_any_sizes_strides_and_types(kernels):
    generator = random.Random(0)
    for _ in range(40):
        queries, keys, dim, value_dim = (generator.choice([1, 2, 6, 17, 48, 99]) for _ in range(4))
        shapes = [(2, 4, queries, dim), (2, 2, keys, dim), (2, 2, keys, value_dim), (2, 1, queries, keys)]
        *tensors, mask = (scrambled(shape, generator, generator.choice(FLOATS)) for shape in shapes)
        mask = generator.choice([None, mask, mask > 0])
        check_attention(kernels, *tensors, mask, causal=generator.random() < 0.3)


@pytest.mark.parametrize(
    "sizes", [(0, 5, 8, 8), (1, 0, 8, 8), (20, 0, 8, 8), (1, 5, 0, 8), (20, 5, 0, 8), (20, 5, 8, 0)]
)
def test_empty_sizes(kernels, sizes):
    check_attention(kernels, *operands(*sizes), scale=1.0)


@few_and_many
def test_equal_inputs_give_equal_bits(kernels, queries):
    tensors = operands(queries, 2000)
    outputs = [torch.empty(1, queries, 2, 32) for _ in range(8)]
    kernels.run([kernels.describe_attention(*tensors, output) for output in outputs], 3)
    assert all(torch.equal(output, outputs[0]) for output in outputs)
