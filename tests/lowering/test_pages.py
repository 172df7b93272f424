"""The kernels on a generator's pages, against torch's attention."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lampwork as lw
from lampwork.ir import pages
from lampwork.ir.pages import PAGE, Sight
from lampwork.lowering.pages import ATTEND_TO_PAGES, STORE_PAGES

POOL_PAGES = 64


def step(pool, query, key, value, places, ends, lengths, table, sinks, sight):
    STORE_PAGES(pool, key, value, places)
    return ATTEND_TO_PAGES(query, pool, ends, lengths, table, sinks, value.shape[2], *sight)


class Batch:
    """Sequences whose pages are shuffled, in a pool that starts as NaN where it can."""

    def __init__(self, lengths, heads, key_heads, dim, value_dim, dtype, sight, has_sinks=False):
        shapes = (heads, dim), (key_heads, dim), (key_heads, value_dim)
        self.sequences = [[torch.randn(length, *shape) for shape in shapes] for length in lengths]
        self.table = torch.randperm(POOL_PAGES)[: POOL_PAGES // len(lengths) * len(lengths)].view(len(lengths), -1)
        record = pages.record_length(dim, value_dim, dtype)
        self.blank = torch.full((POOL_PAGES, key_heads, record), -1 if dtype == torch.int8 else torch.nan, dtype=dtype)
        self.sinks, self.sight = torch.randn(heads) if has_sinks else None, sight

    def run(self, function, *steps):
        """Each step has the next so many tokens of each sequence. Returns each sequence's outputs."""
        pool, done, outputs = self.blank.clone(), [0] * len(self.sequences), [[] for _ in self.sequences]
        for counts in steps:
            parts = [(n, torch.arange(done[n], done[n] + count)) for n, count in enumerate(counts) if count]
            operands = (torch.cat([self.sequences[n][role][at] for n, at in parts]) for role in range(3))
            places = torch.cat([self.table[n, at // PAGE] * PAGE + at % PAGE for n, at in parts])
            done = [before + count for before, count in zip(done, counts, strict=True)]
            rows, sizes = [n for n, _ in parts], [len(at) for _, at in parts]
            indices = torch.tensor(sizes).cumsum(0), torch.tensor(done)[rows], self.table[rows]
            result = function(pool, *operands, places, *indices, self.sinks, self.sight)
            for n, output in zip(rows, result.split(sizes), strict=True):
                outputs[n].append(output)
        return list(map(torch.cat, outputs))


def compiled():
    return torch.no_grad()(lw.compile(step, fullgraph=True, strict=True, dynamic={"places": 0, "ends": 0}))


def test_the_formula_is_torchs_attention():
    batch = Batch([40, 9], 4, 2, 8, 12, torch.float32, Sight(0.3, 0.0, True, 0))
    for found, operands in zip(batch.run(step, (25, 9), (15, 0)), batch.sequences, strict=True):
        heads_first = (one.transpose(0, 1) for one in operands)
        expected = F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=0.3, enable_gqa=True)
        assert_close(found, expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("sizes", "dtype", "sight", "has_sinks"),
    [
        ((9, 3, 64, 64), torch.float16, Sight(0.125, 0.0, True, 0), False),
        ((5, 1, 24, 70), torch.float32, Sight(0.4, 2.0, True, 37), True),
        ((3, 3, 20, 7), torch.int8, Sight(0.3, 0.0, True, 150), False),
        ((50, 1, 8, 8), torch.bfloat16, Sight(0.3, 0.0, False, 0), True),
    ],
)
def test_any_batching_gives_the_same_bits(sizes, dtype, sight, has_sinks):
    batch, fast = Batch([300, 131, 17], *sizes, dtype, sight, has_sinks), compiled()
    whole = batch.run(fast, (300, 131, 17))
    assert_close(whole, batch.run(step, (300, 131, 17)), rtol=1e-4, atol=1e-5)
    steps = [(120, 0, 3), (7, 127, 0), *itertools.repeat((1, 1, 1), 4), (160, 0, 10), (5, 0, 0), *[(1, 0, 0)] * 4]
    if sight.is_causal:
        assert_close(batch.run(fast, *steps), whole, rtol=0, atol=0)
    else:
        assert_close(batch.run(fast, *steps), batch.run(step, *steps), rtol=1e-4, atol=1e-5)


def test_bytes_are_close_to_floats():
    batch = Batch([50], 4, 2, 32, 32, torch.float32, Sight(0.2, 0.0, True, 0))
    (exact,) = batch.run(step, (50,))
    batch.blank = torch.zeros(POOL_PAGES, 2, pages.record_length(32, 32, torch.int8), dtype=torch.int8)
    assert 0 < (batch.run(step, (50,))[0] - exact).norm() / exact.norm() < 0.015


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("role", [1, 2])
def test_a_nan_reaches_only_its_own_sequence(dtype, role):
    batch = Batch([20, 20], 2, 2, 8, 8, dtype, Sight(0.3, 0.0, True, 0))
    batch.sequences[0][role][3] = torch.nan
    spoiled, other = batch.run(compiled(), (19, 19), (1, 1))
    assert spoiled[3:].isnan().all()
    assert other.isfinite().all()
