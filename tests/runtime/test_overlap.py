"""Arguments that come to share memory with one that is written."""

import itertools
import random

import torch
from torch.testing import assert_close

import lampwork as lw
from lampwork.ir.nodes import SymbolSource
from lampwork.runtime import overlap


def test_a_check_of_what_moved_agrees_with_one_of_every_pair():
    memory, chance, written = torch.zeros(48), random.Random(0), frozenset({0, 1, 2})
    check = overlap.OverlapCheck(range(6), written, [SymbolSource(5, "size", 0)])
    starts, lengths, verdicts = [0, 8, 16, 24, 32, 40], [4, 3, 0, 5, 0, 2], []
    for _ in range(3000):
        before = starts[:], lengths[:]
        for moved in chance.sample(range(6), chance.randrange(3)):
            starts[moved] = chance.randrange(42)
        lengths[5] = chance.choice([lengths[5]] * 5 + [1, 6])
        covered = [set(range(start, start + length)) for start, length in zip(starts, lengths, strict=True)]
        verdicts.append(any(covered[a] & covered[b] for a, b in itertools.permutations(range(6), 2) if a in written))
        arguments = [memory[start : start + length] for start, length in zip(starts, lengths, strict=True)]
        assert check.finds_any(arguments) == verdicts[-1], (before, starts, lengths)
        if verdicts[-1] and chance.random() < 0.8:
            starts, lengths = before
    assert 500 < sum(verdicts) < 2500


def add_reversed(cache, token):
    cache.add_(token.flip(0))
    return cache * token


def test_an_argument_that_moves_onto_a_written_one_gets_eagers_result(monkeypatch):
    whole_checks, overlaps = [], overlap.overlaps
    monkeypatch.setattr(overlap, "overlaps", lambda *given: whole_checks.append(1) or overlaps(*given))
    fast, ours, theirs = lw.compile(add_reversed, fullgraph=True), torch.arange(32.0), torch.arange(32.0)
    for start, checks in (0, 1), (16, 1), (24, 1), (15, 2), (1, 3), (0, 3):
        results = [run(x[8:16], x[start : start + 8]) for run, x in ((fast, ours), (add_reversed, theirs))]
        assert_close((results[0], ours), (results[1], theirs))
        assert len(whole_checks) == checks
