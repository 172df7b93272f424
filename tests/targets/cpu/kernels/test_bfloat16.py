"""Products in pairs of bfloat16, and by AMX, on every kind of CPU that has them."""

import pytest
import torch

from lampwork.attn.backends import native
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from tests.attn import oracle
from tests.targets.cpu.kernels import checks, stand_ins
from tests.targets.cpu.kernels.harness import InBfloat16, Kernels, address_of, guarded

IN_FLOATS, IN_PAIRS, IN_AMX = range(3)
BUILDS = [
    pytest.param((choose_instruction_set("auto"), None), None, id="native"),
    pytest.param((stand_ins.AMX, "clang"), IN_AMX, id="amx"),
    pytest.param((stand_ins.FAULTY_AMX, "clang"), IN_PAIRS, id="faulty_amx", marks=pytest.mark.slow),
    stand_ins.on_arm("max", IN_PAIRS),
]


def halves(*shape):
    return torch.randn(shape).bfloat16()


def check_attention(kernels, query, key, value, **options):
    """The weights and the output are each rounded once, and a weight's error is multiplied by its value."""
    expected, expected_lse = oracle.attention(query, key, value, **options)
    problem = checks.placed_problem(checks.as_problem(query, key, value, **options), "end")
    output, lse = (guarded(x.fill_(12345)) for x in problem.empty_results())
    kernels.run([InBfloat16(native.describe(problem, output, lse))], 3)
    bound = (oracle.attention(query, key, value.abs(), **options)[0] + expected.abs()) * checks.rounding_of(
        torch.bfloat16
    )
    assert ((output - expected).abs() <= bound + 1e-5).all()
    checks.assert_close(lse, expected_lse)


@pytest.mark.parametrize(("build", "method"), BUILDS)
def test_each_kernel_agrees_with_float64(build, method, monkeypatch):
    kernels, found = Kernels(*stand_ins.prepare(build, monkeypatch)), torch.zeros((), dtype=torch.int64)
    kernels.library.bfloat16_method(address_of(found))
    assert method in (None, int(found))
    monkeypatch.setattr(checks, "RUNS", [(3, "end")])

    for rows, depth, columns in [(2, 64, 40), (37, 150, 49), (70, 320, 33)]:
        checks.check_matmul(kernels, halves(rows, depth), halves(columns, depth).T)
    image = halves(2, 36, 9, 11)
    for weight, settings in [
        ((40, 36, 3, 3), {"stride": 2}),
        ((70, 36, 1, 1), {}),
        ((48, 18, 3, 3), {"groups": 2}),
        ((40, 9, 3, 3), {"groups": 4}),
    ]:
        checks.check_convolution(kernels, image, halves(*weight), padding=weight[2] // 2, **settings)
    pixels = image.contiguous(memory_format=torch.channels_last)
    for window in (1, 2):
        checks.check_convolution(kernels, pixels, halves(40, 36, window, window), channels_last=True)

    for queries, keys, dim, options in [
        (70, 197, 64, {}),
        (45, 45, 40, {"causal": "top_left"}),
        (20, 33, 7, {}),
        (1, 50, 64, {}),
    ]:
        check_attention(kernels, halves(2, queries, 4, dim), halves(2, keys, 2, dim), halves(2, keys, 2, 37), **options)
    check_attention(kernels, *halves(3, 1, 37, 2, 32), mask=torch.rand(37, 37) < 0.7, softcap=5.0)
