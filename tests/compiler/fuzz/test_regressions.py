"""Programs that `make fuzz` has found a fault with."""

import pytest

from tests.compiler.fuzz.judge import check
from tests.compiler.fuzz.programs import Program

PROGRAMS = {
    "the order of symbolic strides": Program(
        (("float32", (2, 3, 7), (0, 2, 1)),), ("v0 = x0.diagonal(1, 1, 0)", "v1 = v0 == v0", "return v1,"), True
    ),
    "equal symbolic strides": Program(
        (("float16", (5,), (0,)),),
        ("v0 = x0[:-2].unsqueeze(1).clone()", "v1 = v0.unfold(0, 2, 1)", "v2 = v1 < v1", "return v2,"),
        True,
    ),
    "an empty result of symbolic size": Program(
        (("bfloat16", (2,), (0,)),), ("v0 = x0[:-2].unsqueeze(0)", "v1 = v0.mT @ v0", "return v1,"), True
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check(PROGRAMS[name])
