"""The builds that each test runs on. Those of another CPU are slow: see `make test-neon` and `make test-avx512`."""

import pytest
import torch

from lampwork.codegen.targets import Target, choose_target, runnable_targets
from tests.kernels import emulation
from tests.kernels.harness import is_emulated, kernels_for

WIDE_STAND_IN = Target("wide", 16, (*choose_target("auto").flags, "-DLW_WIDE_STAND_IN", "-Wno-psabi"))
"""AVX-512's lanes, tiles and blocks, in portable code."""


def builds():
    for target in runnable_targets():
        yield pytest.param((target, None), id=target.name)
    if runnable_targets()[0].lanes < WIDE_STAND_IN.lanes:
        yield pytest.param((WIDE_STAND_IN, "clang"), id="stand_in", marks=pytest.mark.slow)
    if is_emulated(emulation.NEON):
        for name, command in emulation.COMPILERS.items():
            marks = pytest.mark.slow, emulation.needs_tools(name)
            yield pytest.param((emulation.NEON, command), id=f"neon_{name}", marks=marks)


@pytest.fixture(params=list(builds()))
def target_and_cc(request, monkeypatch):
    if is_emulated(request.param[0]):
        emulation.lend_tensors(monkeypatch)
    return request.param


@pytest.fixture
def target(target_and_cc):
    return target_and_cc[0]


@pytest.fixture
def cc(target_and_cc):
    return target_and_cc[1]


@pytest.fixture
def kernels(target, cc):
    return kernels_for(target, cc)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
