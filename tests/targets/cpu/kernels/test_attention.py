import math
import random

import pytest
import torch

from lampwork import Varlen
from lampwork.attn.backends import native
from lampwork.attn.problem import Problem, Upstream
from tests.targets.cpu.kernels.checks import check_attention, check_attention_gradients, scrambled

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
few_and_many = pytest.mark.parametrize("queries", [1, 3, 37])


def operands(queries, keys, dim=32, value_dim=None, batch=1, heads=2, key_heads=None, dtype=torch.float32):
    key_heads, value_dim = key_heads or heads, dim if value_dim is None else value_dim
    shapes = [(queries, heads, dim), (keys, key_heads, dim), (keys, key_heads, value_dim)]
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
@pytest.mark.parametrize(
    ("queries", "keys", "dim"),
    [(1, 1, 1), (1, 300, 64), (5, 70, 20), (16, 16, 32), (32, 32, 64), (77, 77, 16), (250, 130, 40), (100, 333, 7)],
)
def test_shapes(kernels, queries, keys, dim, causal):
    check_attention(kernels, *operands(queries, keys, dim, batch=2), causal=causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_heads_that_many_queries_read(kernels, dtype):
    check_attention(kernels, *operands(400, 150, 24, 40, batch=2, heads=4, key_heads=2, dtype=dtype), causal="top_left")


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
    check_attention(kernels, *tensors, torch.randn(shape), causal="top_left")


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
    check_attention(kernels, query.sign(), torch.arange(1200.0)[:, None, None].expand(1, -1, 2, 1), value, scale=0.5)


@few_and_many
def test_nan_stays_with_its_query_head_or_dimension(kernels, queries):
    query, key, value = operands(queries, 150, heads=4)
    query[0, 0, 0, 3], key[0, 140, 1, 0], value[0, 70, 2, 5] = math.nan, math.nan, math.nan
    check_attention(kernels, query, key, value)


def test_any_sizes_strides_and_types(kernels):
    generator = random.Random(0)
    for _ in range(40):
        queries, keys, dim, value_dim = (generator.choice([1, 2, 6, 17, 48, 99]) for _ in range(4))
        shapes = [(2, queries, 4, dim), (2, keys, 2, dim), (2, keys, 2, value_dim), (2, 1, queries, keys)]
        *tensors, mask = (scrambled(shape, generator, generator.choice(FLOATS)) for shape in shapes)
        mask = generator.choice([None, mask, mask > 0])
        check_attention(kernels, *tensors, mask, causal=generator.choice([False, False, "top_left"]))


@pytest.mark.parametrize(
    "sizes", [(0, 5, 8, 8), (1, 0, 8, 8), (20, 0, 8, 8), (1, 5, 0, 8), (20, 5, 0, 8), (20, 5, 8, 0)]
)
def test_empty_sizes(kernels, sizes):
    check_attention(kernels, *operands(*sizes), scale=1.0)


@few_and_many
def test_equal_inputs_give_equal_bits(kernels, queries):
    problem = Problem(*operands(queries, 2000))
    results = [problem.empty_results() for _ in range(8)]
    kernels.run([native.describe(problem, *one) for one in results], 3)
    upstream = Upstream(*results[0], torch.randn_like(problem.query), None, False)
    grads = [[torch.empty_like(x) for x in problem[:3]] for _ in range(8)]
    kernels.run([native.describe_backward(upstream, problem, one) for one in grads], 3)
    assert all(all(map(torch.equal, runs[0], run)) for runs in (results, grads) for run in runs)


# ---- which keys a query sees, forward and backward


def check_both_ways(kernels, *arguments, **options):
    check_attention(kernels, *arguments, **options)
    check_attention_gradients(kernels, *arguments, **options)


def random_case(generator):
    """Operands of any strides, and options for `lw.attention`."""
    choose = generator.choice
    dtype, (heads, key_heads) = choose(FLOATS + FLOATS[:1] * 2), choose([(1, 1), (2, 2), (3, 1), (6, 2)])
    dim, value_dim = choose([(16, 16), (32, 32), (7, 20), (40, 3), (1, 1)])
    options = {
        "causal": choose([False, "top_left", "bottom_right"]),
        "window": choose([(-1, -1), (-1, -1), (0, 0), (5, 2), (130, -1), (-1, 9), (40, 250), (2**62, 2**62)]),
        "softcap": choose([None, None, 1.5]),
        "scale": choose([None, 0.3]),
    }
    batch, queries, keys = choose([1, 2]), choose([1, 2, 5, 33, 70, 200]), choose([1, 9, 97, 200, 610])
    form = choose(["plain", "plain", "packed", "lengths"])
    if form == "packed":
        lengths = [[choose([0, 1, 2, 3, 20, 65, 150]) for _ in range(4)] for _ in range(2)]
        options["varlen"] = Varlen.from_lengths(*lengths)
        batch, queries, keys = 1, sum(lengths[0]) + choose([0, 1, 70]), sum(lengths[1]) + choose([0, 3])
    if form == "lengths":
        options["key_lengths"] = torch.tensor([choose([0, keys // 2, keys]) for _ in range(batch)])
    shapes = [(batch, queries, heads, dim), (batch, keys, key_heads, dim), (batch, keys, key_heads, value_dim)]
    layout = choose([lambda shape: torch.randn(shape).to(dtype), lambda shape: scrambled(shape, generator, dtype)])
    mask = scrambled([choose([1, size]) for size in (batch, heads, queries, keys)], generator, dtype)
    return [layout(shape) for shape in shapes], options | {"mask": choose([None, None, mask, mask > -0.5])}


@pytest.mark.parametrize("seed", range(4))
def test_a_spread_of_options(kernels, seed):
    generator = random.Random(seed)
    for _ in range(40):
        tensors, options = random_case(generator)
        check_both_ways(kernels, *tensors, **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_spread_of_neighborhoods(kernels, seed):
    generator = random.Random(seed)
    for rank, longest in [(1, 700), (2, 45), (3, 11)] * 6:
        sizes = [generator.randint(1, longest) for _ in range(rank)]
        dilations = [generator.choice([1, 1, min(2, size), min(3, size)]) for size in sizes]
        windows = [generator.randint(1, min(size // gap, 13)) for size, gap in zip(sizes, dilations, strict=True)]
        strides = [generator.choice([1, generator.randint(1, window)]) for window in windows]
        grid = (sizes, windows, strides, dilations, [generator.random() < 0.3 for _ in sizes])
        heads, dtype = generator.choice([1, 2]), generator.choice(FLOATS)
        tensors = operands(math.prod(sizes), math.prod(sizes), 16, 24, heads=heads, key_heads=1, dtype=dtype)
        check_both_ways(kernels, *tensors, grid=grid)


def test_threads_share_the_rows_of_one_grid(kernels):
    grid = ([130, 9], [3, 5], [1, 1], [1, 1], [False, False])
    check_both_ways(kernels, *operands(130 * 9, 130 * 9, 8, heads=1), grid=grid)


def test_gradients_of_more_queries_than_the_threads_can_share_at_once(kernels):
    check_attention_gradients(kernels, *operands(1200, 400, 500, 4, heads=1), causal="bottom_right")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("page_size", [1, 16, 100])
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_pages(kernels, packed, page_size, dtype):
    lengths, width = torch.tensor([700, 0, 1, 130]), math.ceil(700 / page_size)
    table = torch.randperm(4 * width).view(4, width)
    table = table.masked_fill(torch.arange(width) * page_size >= lengths[:, None], -(2**40))
    key, value = (torch.randn(4 * width, page_size, 2, 24).to(dtype) for _ in range(2))
    for queries in (1, 40):
        options = {"varlen": Varlen.from_lengths([queries, 2, 0, 1])} if packed else {}
        query = torch.randn(*((1, queries + 4) if packed else (4, queries)), 6, 24).to(dtype)
        for more in ({"causal": "bottom_right"}, {"window": (150, 0)}):
            check_attention(kernels, query, key, value, block_table=table, key_lengths=lengths, **options, **more)


def test_keys_that_no_sequence_has_are_never_read(kernels):
    query, key, value = operands(50, 120, batch=2)
    problem = native.prepared(Problem(query, key, value, key_lengths=torch.tensor([77, 0])))
    clean, poisoned = problem.empty_results(), problem.empty_results()
    kernels.run([native.describe(problem, *clean)], 2)
    key[0, 77:] = value[0, 77:] = key[1] = value[1] = math.nan
    kernels.run([native.describe(problem, *poisoned)], 2)
    assert all(map(torch.equal, clean, poisoned))


@few_and_many
def test_gradients_where_the_log_sum_exp_has_lost_its_bits(kernels, queries):
    mask = torch.zeros(queries, 500)
    mask[0] = torch.finfo(torch.float32).min
    mask[1:2] = -math.inf
    check_attention_gradients(kernels, *operands(queries, 500, heads=1), mask)


@pytest.mark.parametrize("sizes", [(0, 5, 8, 8), (20, 0, 8, 8), (20, 5, 0, 8), (20, 5, 8, 0), (70, 100, 512, 512)])
def test_gradients_at_the_least_and_greatest_sizes(kernels, sizes):
    check_attention_gradients(kernels, *operands(*sizes), scale=0.05)
