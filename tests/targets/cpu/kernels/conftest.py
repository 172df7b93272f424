"""The builds that each test runs on. Those of another CPU are slow: see `make test-slow`."""

import pytest
import torch

from lampwork.targets.cpu.instruction_sets import InstructionSet, choose_instruction_set, runnable_instruction_sets
from tests.targets.cpu.kernels import emulation
from tests.targets.cpu.kernels.harness import is_emulated, kernels_for

WIDE_STAND_IN = InstructionSet("wide", 16, (*choose_instruction_set("auto").flags, "-DLW_WIDE_STAND_IN", "-Wno-psabi"))
"""AVX-512's lanes, tiles and blocks, in portable code."""


def builds():
    for target in runnable_instruction_sets():
        yield pytest.param((target, None), id=target.name)
    if runnable_instruction_sets()[0].lanes < WIDE_STAND_IN.lanes:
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
