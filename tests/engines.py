"""The `engine` fixture: each backend on each device that it runs on."""

from typing import NamedTuple

import pytest
import torch

import lampwork as lw


class Engine(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}-{self.device}"


def _engines(*inductor_marks):
    found = [pytest.param(Engine("native", "cpu")), pytest.param(Engine("inductor", "cpu"), marks=inductor_marks)]
    if torch.cuda.is_available():
        found.append(pytest.param(Engine("inductor", "cuda"), marks=pytest.mark.cuda))
    return found


@pytest.fixture(params=_engines(), ids=str)
def engine(request):
    return request.param


# Inductor takes seconds to build each new kernel for the CPU. On a test, this leaves that case out of the default run.
slow_with_inductor = pytest.mark.parametrize("engine", _engines(pytest.mark.slow), ids=str, indirect=True)


@pytest.fixture
def device(engine):
    """The engine's device, with its backend as the option in force."""
    with lw.options(backend=engine.backend):
        yield engine.device
