"""Attention in 16-bit integers, which only x86 has. Elsewhere the same problems are solved in floats."""

import math
from pathlib import Path

import pytest
import torch

from lampwork.attn.backends import native
from tests.targets.cpu.kernels import checks
from tests.targets.cpu.kernels.harness import guarded

MAY_ROUND = -7
"""Where that field lies, from the end of an `lw_attention_problem`."""
TOLERANCE = 1e-3


def attend(kernels, *operands, may_round=True, **options):
    problem = checks.placed_problem(checks.as_problem(*operands, **options), "end")
    output, lse = (guarded(x.fill_(12345)) for x in problem.empty_results())
    described = bytearray(native.describe(problem, output, lse))
    described[MAY_ROUND] = may_round
    kernels.run([native.Forward(described)], 2)
    return output


def check(kernels, *operands, **options):
    """Each dimension of the values has a scale of its own, so each must be right by itself."""
    expected, _ = checks.expect_attention(*operands, **options)
    scale = operands[2].nan_to_num(0, 0, 0).abs().amax((0, 1, 2)).clamp(min=1e-30)
    actual = attend(kernels, *operands, **options)
    torch.testing.assert_close(actual / scale, (expected / scale).float(), rtol=0, atol=TOLERANCE, equal_nan=True)


def operands(queries=130, keys=201, dim=64, value_dim=64):
    return torch.randn(2, queries, 4, dim), torch.randn(2, keys, 2, dim), torch.randn(2, keys, 2, value_dim)


def test_it_rounds_where_the_cpu_gains(kernels, target):
    gains = target.name == "avx2" or (target.name == "avx512" and "avx512_vnni" in Path("/proc/cpuinfo").read_text())
    given = operands()
    assert torch.equal(attend(kernels, *given), attend(kernels, *given, may_round=False)) != gains


@pytest.mark.parametrize("sizes", [(130, 201, 64, 64), (49, 1, 1, 3), (65, 97, 41, 70), (100, 400, 130, 8)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (20, 3)}], ids=["all", "causal", "window"])
def test_shapes(kernels, sizes, options):
    check(kernels, *operands(*sizes), **options)


def test_a_mask_that_hides_whole_blocks_and_rows(kernels):
    mask = torch.rand(2, 1, 130, 201) < 0.5
    mask[0, :, :, :150], mask[1, :, 7] = False, False
    check(kernels, *operands(), mask=mask)


def test_the_largest_sums_do_not_overflow(kernels):
    query, key, value = map(torch.ones_like, operands(dim=256))
    key[:, 100:], value[:, 100:] = -1, -1
    check(kernels, query / 20, key, value)


def test_dimensions_and_heads_of_any_magnitude(kernels):
    query, key, value = operands()
    value[..., 3], value[..., 5], key[0, :, 1], query[:, 9] = value[..., 3] * 1e20, 0, 0, 0
    check(kernels, query * 1e-15, key * 1e15, value)


def test_many_small_weights_beside_a_large_one_still_count(kernels):
    query, key, value = operands(keys=3000)
    query[..., 0], key[..., 0], key[:, 0, :, 0], value[:, 1:] = 8, 0, 10, value[:, 1:] + 3
    check(kernels, query, key, value)


def test_nan_stays_with_its_query_head_or_dimension(kernels):
    query, key, value = operands()
    query[0, 5, 0, 0], key[0, 9, 1, 2], value[1, 3, 0, 7] = math.nan, math.nan, math.nan
    check(kernels, query, key, value)
