"""The `engine` fixture: each backend on each device that it runs on."""

import contextlib
from typing import NamedTuple

import pytest
import torch

import lampwork as lw
from lampwork.attn.choice import forget_verdicts


class Engine(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}-{self.device}"


def _engines(*inductor_marks):
    found = [pytest.param(Engine("native", "cpu")), pytest.param(Engine("inductor", "cpu"), marks=inductor_marks)]
    found.append(pytest.param(Engine("triton", "cpu"), marks=pytest.mark.slow))
    if torch.cuda.is_available():
        found += (pytest.param(Engine(name, "cuda"), marks=pytest.mark.cuda) for name in ("triton", "inductor"))
    return found


@pytest.fixture(params=_engines(), ids=str)
def engine(request):
    with interpreting(request.param == ("triton", "cpu")):
        yield request.param


# Inductor takes seconds to build each new kernel for the CPU. On a test, this leaves that case out of the default run.
slow_with_inductor = pytest.mark.parametrize("engine", _engines(pytest.mark.slow), ids=str, indirect=True)


@pytest.fixture
def device(engine):
    """The engine's device, with its backend as the option in force."""
    with lw.options(backend=engine.backend):
        yield engine.device


@contextlib.contextmanager
def interpreting(is_wanted=True):
    """Lets the triton backend take CPU tensors."""
    with pytest.MonkeyPatch.context() as patch:
        if is_wanted:
            import triton  # noqa: F401 (imported with the variable set, it could compile nothing later)

            patch.setenv("TRITON_INTERPRET", "1")
        forget_verdicts()
        yield
    forget_verdicts()
