import pytest
import torch


@pytest.fixture(autouse=True)
def _forget_torchs_graphs():
    torch.compiler.reset()
