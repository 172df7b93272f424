"""The `machine` fixture. Tests marked `both_machines` run with and without a pretended accelerator.

`--accelerator` pretends in every test.
"""

import os
from pathlib import Path

import pytest
import torch

from tests.accelerator.pretence import pretend


def pytest_generate_tests(metafunc):
    is_settled = metafunc.config.getoption("accelerator") or torch.accelerator.is_available()
    if metafunc.definition.get_closest_marker("both_machines") and not is_settled:
        metafunc.parametrize("machine", ["plain", "accelerator"], indirect=True)


@pytest.fixture(autouse=True)
def machine(request):
    if getattr(request, "param", None) == "accelerator" or request.config.getoption("accelerator"):
        request.getfixturevalue("accelerator")


@pytest.fixture
def accelerator(monkeypatch):
    if not torch.accelerator.is_available():
        pretend(monkeypatch.setattr)
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
