import pytest
import torch

from lampwork.codegen.targets import runnable_targets
from tests.kernels.harness import kernels_for


@pytest.fixture(params=runnable_targets(), ids=lambda target: target.name)
def target(request):
    return request.param


@pytest.fixture
def kernels(target):
    return kernels_for(target)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
