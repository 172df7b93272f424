"""Where options come from, and the counters."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lampwork as lw
from lampwork.support.config import Options, resolve


def test_a_keyword_beats_a_block_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("LAMPWORK_RECOMPILE_LIMIT", "3")
    with lw.options(recompile_limit=4), lw.options(strict=True):
        assert (resolve().recompile_limit, resolve().strict) == (4, True)
        assert resolve(recompile_limit=5).recompile_limit == 5
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(resolve).result().recompile_limit == 3
    assert (resolve().recompile_limit, resolve().strict) == (3, False)


def test_options_are_read_when_compile_is_called():
    with lw.options(enabled=False):
        fast = lw.compile(torch.sin)
    with lw.counters.expect(graphs=0):
        fast(torch.ones(1))


def test_a_bad_value_names_where_it_came_from(monkeypatch):
    with pytest.raises(ValueError, match="recompile_limit must be a whole number, at least 1, not 0"):
        resolve(recompile_limit=0)
    monkeypatch.setenv("LAMPWORK_STRICT", "very")
    with pytest.raises(ValueError, match="LAMPWORK_STRICT must be true or false, not 'very'"):
        resolve()


def test_expect_says_what_differed():
    with pytest.raises(AssertionError, match="graphs grew by 0, not 1"), lw.counters.expect(graphs=1):
        pass
    with pytest.raises(TypeError, match="unknown counter 'graph'"), lw.counters.expect(graph=1):
        pass


def test_every_option_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "options.md").read_text()
    documented = re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert {field.name for field in dataclasses.fields(Options)} - {"keywords", "recipe"} <= set(documented)
