import pytest
import torch

import lampwork as lw


@pytest.fixture(autouse=True)
def _fresh_start():
    lw.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield
