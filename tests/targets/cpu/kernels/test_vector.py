import functools
import math
from ctypes import c_int64, c_void_p

import pytest
import torch

from tests.targets.cpu.kernels.harness import build, guarded

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 1e-39, 3.4e38, -3.4e38, 0.5, -0.5, 1, -1, 1.5, 2.5]
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "bool": torch.bool}

probes_for = functools.cache(functools.partial(build, "vector_probe.c"))


@pytest.fixture
def probe(target, cc):
    def call(name, *arguments):
        getattr(probes_for(target, cc), f"probe_{name}")(
            *(c_void_p(value.data_ptr()) if torch.is_tensor(value) else c_int64(value) for value in arguments)
        )

    return call


def apply(probe, name, *inputs):
    output = torch.empty_like(inputs[0])
    probe(name, *inputs, output, output.numel())
    return output


def samples():
    """Special values, floats of every magnitude, and a dense sweep of the range where functions bend."""
    any_bits = torch.randint(-(2**31), 2**31, (100_003,), dtype=torch.int32).view(torch.float32)
    return torch.cat([torch.tensor(SPECIAL), any_bits, torch.linspace(-110, 110, 50_001), 2 * torch.randn(100_000)])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.float()
    special = ~rounded.isfinite() | (exact == 0)
    assert_same(actual[special], rounded[special])
    spacing = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
    assert ((actual - exact).abs() / spacing)[~special].max() <= ulps


@pytest.mark.parametrize("name", ["abs", "floor", "ceil", "trunc", "round"])
def test_exact_functions(probe, name):
    x = samples()
    assert_same(apply(probe, name, x), getattr(torch, name)(x))


@pytest.mark.parametrize(
    ("name", "ulps"),
    [("sqrt", 0.5), ("exp", 2), ("log", 2), ("erf", 2), ("tanh", 2), ("sigmoid", 3), ("sin", 2), ("cos", 2)],
)
def test_elementary_functions(probe, name, ulps):
    x = samples()
    assert_within_ulps(apply(probe, name, x), getattr(torch, name)(x.double()), ulps)


def test_exp_of_negative_numbers(probe):
    x = -samples().abs()
    assert_within_ulps(apply(probe, "exp_negative", x), x.double().exp(), 2)


def test_softmax_weights(probe):
    x = -samples().abs()
    weights = apply(probe, "softmax_weight", x)
    torch.testing.assert_close(weights.double(), x.double().exp(), rtol=0, atol=2e-7, equal_nan=True)
    assert (weights[x == 0] == 1).all()
    assert (weights[x < -88] == 0).all()


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extremes_keep_nan(probe, name):
    a, b = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL)).T.contiguous()
    assert_same(apply(probe, name, a, b), torch.where(a == b, a, getattr(torch, name)(a, b)))


@pytest.mark.parametrize(("name", "limit"), [("zero", 0.0), ("one", 1.0), ("nan", math.nan)])
def test_clamps_to_a_constant_keep_nan_and_the_sign_of_zero(probe, name, limit):
    x = torch.tensor(SPECIAL)
    assert_same(apply(probe, f"at_least_{name}", x), torch.where(x < limit, limit, x))
    assert_same(apply(probe, f"at_most_{name}", x), torch.where(x > limit, limit, x))


def test_a_loaded_boolean_fills_its_lane(probe):
    flags, x, y = torch.tensor([0, 1, 255, 0, 0, 128, 2] * 5, dtype=torch.uint8), torch.randn(35), torch.empty(35)
    probe("where", flags, x, y, 35)
    assert_same(y, torch.where(flags != 0, x, 0))


@pytest.mark.parametrize("form", ["round", "scalar_round"])
@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_rounding_to_half_types(probe, form, name):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(TYPES[name]).double()
    ties = ((every[1:] + every[:-1]) / 2).float()
    beside = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    x = torch.cat([every.float(), ties, *beside, torch.tensor([65519.996, 65520]), samples()])
    assert_same(apply(probe, f"{form}_{name}", x), x.to(TYPES[name]).float())


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("side", ["start", "end"])
def test_loads_and_stores_touch_only_live_lanes(probe, name, side):
    for count in range(1, 36):
        for read_step, write_step in [(1, 1), (2, 1), (3, 2)]:
            source = guarded(torch.randint(0, 4, [count * read_step]).to(TYPES[name])[::read_step], side)
            memory = guarded(torch.ones((count - 1) * write_step + 1, dtype=TYPES[name]), side)
            expected = memory.clone()
            expected[::write_step] = source
            probe(f"copy_{name}", source, read_step, memory, write_step, count)
            assert torch.equal(memory, expected)


@pytest.mark.parametrize("count", [1, 7, 16, 37])
@pytest.mark.parametrize("with_nan", [False, True])
def test_folding_lanes(probe, count, with_nan):
    x, results = torch.randint(-4000, -1, [count]).float(), torch.empty(5, dtype=torch.float64)
    if with_nan:
        x[count // 2] = math.nan
    probe("reduce", x, results, count)
    exact = x.double()
    assert_same(results, torch.stack([exact.sum(), exact.max(), exact.min(), exact.sum(), exact.square().sum()]))
