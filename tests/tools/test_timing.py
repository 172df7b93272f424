"""`time_kernels` reports what ran. How long that took is for benchmarks to judge."""

import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork.tools.report.ceilings import Ceilings
from lampwork.tools.report.timing import KernelTime


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(48, 48) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x.softmax(-1)


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"replay_sizes": (7,)}], ids=["plain", "replayed"])
def test_each_kernel_has_its_line_shape_and_work_also_once_loaded(options):
    fast, x = lw.compile(Twice(), dynamic={"x": 0}, **options), torch.randn(7, 48)
    fast(torch.randn(5, 48))
    lw.reset()
    with lw.counters.expect(traces=0):
        times = lw.time_kernels(lambda: fast(x), repeats=2)

    product, softmax = sorted(times.kernels, key=lambda one: -one.launches)
    assert (product.shape, product.launches, product.operations) == ((1, 7, 48, 48), 2, 2 * 2 * 7 * 48 * 48)
    assert product.bytes == 2 * 4 * (48 * 48 + 48 + 2 * 7 * 48)
    assert product.line.endswith("x = layer(x).relu()")
    assert f"void {product.kernel}(" in lw.explain(fast).source
    assert (softmax.shape, softmax.bytes) == ((7, 48), 2 * 4 * 7 * 48)
    # A maximum; a difference, exp and a sum; one reciprocal; and a difference, exp and a product.
    assert softmax.operations == 7 * (48 + 3 * 48 + 1 + 3 * 48)
    assert all(one.seconds > 0 for one in times.kernels)
    assert min(times.ceilings) > 0
    assert "1x7x48x48" in str(times)


def test_the_nearer_ceiling_is_the_bound():
    ceilings = Ceilings(operations_per_second=100, bytes_per_second=10)
    assert KernelTime("k", "", (), 1, 2.0, operations=100, bytes=5).against(ceilings) == (0.5, "compute")
    assert KernelTime("k", "", (), 1, 2.0, operations=100, bytes=15).against(ceilings) == (0.75, "memory")


def test_bad_input():
    with pytest.raises(TypeError, match="function of no arguments"):
        lw.time_kernels(torch.ones(2))
    with pytest.raises(ValueError, match="repeats"):
        lw.time_kernels(print, repeats=0)


def test_a_kernel_in_a_loop_counts_for_each_step():
    compiled, x = lw.compile(torch.nn.RNN(8, 64).requires_grad_(False)), torch.randn(11, 1, 8)
    kernels = lw.time_kernels(lambda: compiled(x), repeats=1).kernels
    assert [(one.launches, one.operations) for one in kernels if one.shape == (1, 1, 64, 64)] == [
        (11, 11 * 2 * 64 * 64)
    ]


def test_a_larger_team_is_simulated():
    layer, x = torch.nn.Linear(512, 2048).requires_grad_(False), torch.randn(256, 512)
    compiled, results = lw.compile(layer), []
    few, many = (lw.time_kernels(lambda: results.append(compiled(x)), repeats=1, threads=n) for n in (1, 16))
    torch.testing.assert_close(results, [layer(x)] * 4, rtol=1e-4, atol=1e-4)
    assert max(few.kernels[0].tasks, 15) < many.kernels[0].tasks
    assert few.busy_share == pytest.approx(1)
    assert "16 simulated threads" in str(many)
