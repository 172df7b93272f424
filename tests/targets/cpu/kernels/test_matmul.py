import math
import random

import pytest
import torch

from tests.targets.cpu.kernels.checks import assert_close, check_matmul, scrambled
from tests.targets.cpu.kernels.harness import guarded, operand

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def matrix(rows, columns, transposed, dtype=torch.float32):
    return torch.randn(columns, rows).to(dtype).T if transposed else torch.randn(rows, columns).to(dtype)


@pytest.mark.parametrize("form", ["linear", "plain", "weight gradient", "both transposed"])
def test_every_count_of_rows(kernels, form):
    left_transposed, right_transposed = (
        form in ("weight gradient", "both transposed"),
        form in ("linear", "both transposed"),
    )
    for rows in [*range(1, 20), 24, 25, 32, 33, 49, 64, 77]:
        check_matmul(kernels, matrix(rows, 131, left_transposed), matrix(131, 103, right_transposed))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (401, 96, 419),
        (70, 4100, 90),
        (210, 3500, 530),
        (2, 20011, 37),
        (20, 9001, 5),
        (3, 70, 9001),
        (3000, 5, 3),
        (10, 1100, 999),
    ],
)
def test_shapes_that_take_several_blocks(kernels, rows, depth, columns, transposed):
    check_matmul(kernels, matrix(rows, depth, False), matrix(depth, columns, transposed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deep_weight_gradient(kernels, dtype):
    check_matmul(kernels, matrix(119, 2500, True, dtype), matrix(2500, 230, False, dtype))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_half_types_are_summed_in_float32(kernels, dtype, transposed):
    for rows in (1, 3, 7, 18, 48):
        check_matmul(kernels, matrix(rows, 333, False, dtype), matrix(333, 70, transposed, dtype))
        check_matmul(kernels, matrix(rows, 128, False), matrix(128, 64, transposed, dtype))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 130, 70), (3, 2, 40), (16, 64, 33), (49, 334, 70), (500, 96, 20)]
)
def test_bfloat16_factors_that_pair_up_along_the_depth(kernels, rows, depth, columns):
    left, right = matrix(rows, depth, False, torch.bfloat16), matrix(depth, columns, True, torch.bfloat16)
    check_matmul(kernels, left, right)
    check_matmul(kernels, torch.randn(2, rows, depth + 1).bfloat16()[..., 1:], right)


def test_a_tall_product_whose_threads_keep_their_rows(kernels):
    check_matmul(kernels, matrix(1201, 70, False), matrix(70, 430, False))


def test_any_sizes_strides_and_types(kernels):
    generator = random.Random(0)
    for _ in range(60):
        outer, inner = generator.randint(1, 2), generator.randint(1, 3)
        rows, depth, columns = (generator.choice([1, 2, 5, 16, 17, 40, 67, 100]) for _ in range(3))
        left = scrambled([outer, inner, rows, depth], generator, generator.choice(FLOATS))
        right = scrambled([outer, inner, depth, columns], generator, generator.choice(FLOATS))
        check_matmul(kernels, left, right)


def test_zero_strides(kernels):
    check_matmul(kernels, torch.randn(2, 1, 20, 70), torch.randn(1, 3, 70, 33))
    check_matmul(kernels, torch.randn(2, 3, 5, 70), torch.randn(50, 70).T)
    check_matmul(kernels, torch.randn(20, 1).expand(20, 70), torch.randn(1, 33).expand(70, 33))
    check_matmul(kernels, torch.randn(1, 70).expand(20, 70), torch.randn(70, 1).expand(70, 33))


@pytest.mark.parametrize("name", ["left", "right"])
@pytest.mark.parametrize("axis", [2, 3])
def test_negative_strides(kernels, name, axis):
    tensors = {"left": guarded(torch.randn(1, 1, 35, 70)), "right": guarded(torch.randn(1, 1, 50, 70).mT)}
    output = torch.empty(1, 1, 35, 50)
    problem = kernels.describe_matmul(*tensors.values(), output)
    setattr(problem, name, operand(tensors[name], reverse=axis))
    kernels.run([problem], 2)
    left, right = (tensors | {name: tensors[name].flip(axis)}).values()
    assert_close(output, left.double() @ right.double())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 5, 5), (5, 5, 0), (1, 0, 40), (40, 0, 70), (0, 0, 0)])
def test_empty_sizes(kernels, rows, depth, columns, transposed):
    check_matmul(kernels, matrix(rows, depth, False), matrix(depth, columns, transposed))
    check_matmul(kernels, torch.randn(0, 2, 3), torch.randn(0, 3, 4))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [3, 19, 45])
def test_nan_and_infinity_stay_in_their_rows_and_columns(kernels, rows, transposed):
    left, right = matrix(rows, 83, False), matrix(83, 50, transposed)
    left[1, 82], left[-1, 0], right[82, 49], right[40, 3] = math.inf, math.nan, -math.inf, math.nan
    check_matmul(kernels, left, right)


def test_equal_inputs_give_equal_bits(kernels):
    left, right = torch.randn(101, 300), torch.randn(500, 300).T
    outputs = [torch.empty(101, 500) for _ in range(8)]
    kernels.run([kernels.describe_matmul(left, right, output) for output in outputs], 3)
    assert all(torch.equal(output, outputs[0]) for output in outputs)
