"""Matmul in the dtypes other than float32, and attention that is written out."""

import math

import pytest
import torch
from torch import randint, randn

import lampwork as lw
from tests.agreement import assert_native, interpreted

SHAPES = [(30, 41, 50), (201, 601, 300), (2, 1100, 7)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integers_wrap_and_float64_keeps_its_digits(dtype, each_target):
    def draw(*shape):
        if dtype.is_floating_point:
            return randn(shape, dtype=dtype)
        return randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)

    calls = [(draw(2, rows, depth), draw(2, columns, depth)) for rows, depth, columns in SHAPES]
    fast = assert_native(lambda a, b: (a @ b.mT, a @ b[0].T.contiguous()), *calls, atol=1e-11, rtol=0)
    assert "lw_plain_matmul" in lw.explain(fast).source


def test_bytes_give_int32(each_target):
    calls = [[randint(-128, 128, shape, dtype=torch.int8) for shape in (one[:2], one[1:])] for one in SHAPES]
    assert_native(lambda a, b: torch._int_mm(a, b), *calls, [torch.full_like(one, -128) for one in calls[0]])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_int8_weight_is_read_where_it_lies(is_transposed, each_target):
    weight = randint(-128, 128, (91, 91), dtype=torch.int8)
    calls = [(randint(-9, 9, (rows, 91)).float(), weight.T if is_transposed else weight) for rows in (2, 5, 100)]
    assert lw.explain(assert_native(lambda x, w: x @ w.float(), *calls)).kernels == 1


def attend(adjust):
    return lambda q, k, v, mask: adjust(q @ k.mT / 3, mask).softmax(-1) @ v


def calls(lengths=(20, 70)):
    return [(randn(2, 3, n, 8), randn(2, 3, n, 8), randn(2, 3, n, 5), torch.rand(2, 1, n, n) < 0.3) for n in lengths]


FUSED = {
    "plain": lambda scores, mask: scores,
    "added": lambda scores, mask: scores * 2 + mask * torch.finfo(torch.float32).min,
    "filled": lambda scores, mask: scores.masked_fill(mask, -math.inf),
    "chosen": lambda scores, mask: torch.where(~mask, scores, -5.0),
}


@pytest.mark.parametrize("name", FUSED)
def test_attention_is_fused_and_keeps_eagers_nans(name):
    hard = calls((33,))[0]
    hard[3][0, 0, 4], hard[3][1, 0, :, 7], hard[1][1, 0, 7] = True, True, math.nan
    source = lw.explain(assert_native(attend(FUSED[name]), *calls(), hard)).source
    assert ("lw_attention(" in source, "lw_matmul(" in source) == (True, False)
    assert_native(attend(FUSED[name]), hard, backend=interpreted)


def test_one_query_is_fused_too():
    (q, k, v, mask), *_ = calls()
    fast = assert_native(attend(FUSED["filled"]), (q[:, :, :1], k, v, mask[:, :, :1]))
    assert "lw_attention(" in lw.explain(fast).source


def returning_weights(q, k, v, _):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


NOT_FUSED = {
    "weights are returned": returning_weights,
    "over the queries": lambda q, k, v, _: (q @ k.mT).softmax(-2) @ v,
    "transposed": lambda q, k, v, _: (q @ k.mT).softmax(-1).mT @ v,
    "heads are mixed": lambda q, k, v, _: (q @ k.mT).flatten(1, 2).softmax(1).view(2, 3, 20, 20) @ v,
    "scaled after the mask": attend(lambda scores, mask: (scores + mask) * 2),
}


@pytest.mark.parametrize("name", NOT_FUSED)
def test_what_only_looks_like_attention(name):
    assert "lw_attention(" not in lw.explain(assert_native(NOT_FUSED[name], calls()[0])).source


@pytest.mark.parametrize(("upper", "left", "unit"), [(False, True, True), (True, True, False), (True, False, False)])
def test_small_triangular_systems(upper, left, unit):
    unread = torch.full((9, 9), torch.nan).tril(-1) if upper else torch.full((9, 9), torch.nan).triu(1)
    matrix, given = randn(3, 1, 9, 9) / 4 + 2 * torch.eye(9) + unread, randn(2, 9, 5)
    options = {"upper": upper, "left": left, "unitriangular": unit}
    assert_native(lambda a, b: torch.linalg.solve_triangular(a, b, **options), (matrix, given if left else given.mT))
