"""The builds that each test runs on. Those of another CPU are slow: see `make test-slow`."""

import pytest
import torch

from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from tests.targets.cpu.kernels import emulation, stand_ins
from tests.targets.cpu.kernels.harness import is_emulated, kernels_for


def builds():
    for target in runnable_instruction_sets():
        yield pytest.param((target, None), id=target.name)
    if runnable_instruction_sets()[0].lanes < stand_ins.WIDE.lanes:
        yield pytest.param((stand_ins.WIDE, "clang"), id="stand_in", marks=pytest.mark.slow)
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
