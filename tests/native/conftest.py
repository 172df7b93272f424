import pytest
import torch

import lampwork as lw
from lampwork.codegen.targets import runnable_targets

pytest.register_assert_rewrite("tests.native.agreement")


@pytest.fixture(autouse=True)
def fresh_start():
    lw.reset()
    torch.manual_seed(0)


@pytest.fixture(params=[target.name for target in runnable_targets()])
def each_target(request):
    with lw.options(cpu_target=request.param):
        yield request.param
