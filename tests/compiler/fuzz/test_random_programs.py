"""A short, seeded run of `make fuzz`, and proof that it can find a fault."""

import functools
import math

import pytest

from lampwork.schedule import writes
from lampwork.targets import planning
from tests.compiler.fuzz.judge import check
from tests.compiler.fuzz.sweep import BATCH, draw_programs, fault


@functools.cache
def batches(seed):
    drawn = draw_programs(seed, count=90)
    static, dynamic = ([program for program in drawn if program.dynamic == kind] for kind in (False, True))
    return [*(static[start : start + BATCH] for start in range(0, len(static), BATCH)), dynamic[:BATCH]]


def test_eager_the_interpreter_and_the_c_agree():
    for batch in batches(0):
        check(*batch)


def ignore_writes(self, value, after):
    return math.inf


def free_inputs_early(self, step):
    self.free([buffer for buffer in getattr(step, "buffers", ()) if buffer in self.cells][:1])
    add(self, step)


add = planning._Planner.add


@pytest.mark.parametrize(
    ("owner", "name", "planted"),
    [(writes.Writes, "next_write", ignore_writes), (planning._Planner, "add", free_inputs_early)],
    ids=["fusion moves a read past a write", "planning reuses live memory"],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, planted):
    monkeypatch.setattr(owner, name, planted)
    assert any("the C differs from eager" in (fault(*batch) or "") for seed in range(4) for batch in batches(seed))
