import contextlib
from typing import NamedTuple

import pytest
import torch

import lampwork as lw
from lampwork.attn.backends.base import Needs
from lampwork.attn.choice import BACKENDS
from tests.attn import stand_ins
from tests.engines import interpreting


class Place(NamedTuple):
    name: str
    device: str

    def __str__(self):
        is_stand_in = self.device == "cpu" and self.name in stand_ins.BUILDERS
        return f"{self.name}-{'stand_in' if is_stand_in else self.device}"


# Triton's interpreter is slow, so tests/targets/triton has a sample of these.
PLACES = [pytest.param(Place(name, "cpu"), marks=[pytest.mark.slow] * (name == "triton")) for name in BACKENDS]
if torch.cuda.is_available():
    PLACES += [pytest.param(Place(name, "cuda"), marks=pytest.mark.cuda) for name in BACKENDS if name != "native"]


@pytest.fixture(params=PLACES, ids=str)
def backend(request):
    """Each backend's name and device. On the CPU a GPU library is a stand-in. Parametrise it with pairs to choose."""
    place = Place(*request.param)
    with contextlib.ExitStack() as stack:
        if place.device == "cpu" and place.name in stand_ins.BUILDERS:
            stack.enter_context(stand_ins.installed(place.name, stand_ins.BUILDERS[place.name]()))
        elif place == ("triton", "cpu"):
            stack.enter_context(interpreting())
        elif place.device == "cuda":
            plainest = Needs(torch.device("cuda"), torch.float16, 64, 64, 0, ())
            if reason := BACKENDS[place.name].support.refusal(plainest) or lw.attention_backends()[place.name]:
                pytest.skip(f"{place.name}: {reason}")
        yield place
