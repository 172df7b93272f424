import pytest
import torch

import lampwork as lw


@pytest.fixture(autouse=True)
def _fresh_start():
    lw.reset()
    torch.compiler.reset()
