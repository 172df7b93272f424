"""A short run of `make fuzz-python`, and proof that it can find a fault."""

import contextlib

import pytest

from lampwork.frontend.dynamo import observations, setup
from tests.compiler.fuzz.python_judge import check


@pytest.mark.parametrize("seed", range(22))
def test_a_program_agrees_with_eager(seed):
    check(seed)


@pytest.mark.parametrize(
    ("owner", "names", "planted"),
    [
        (observations.Watch, ["names_hold", "answers_hold"], lambda *_: True),
        (setup, ["noting_effects"], lambda **_: contextlib.nullcontext()),
    ],
    ids=["observations are not checked", "a failed graph is not undone"],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, names, planted):
    for name in names:
        monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match="Seed"):
        for seed in (seed for seed in range(1000, 1400) if seed % 10 > 1):
            check(seed)
