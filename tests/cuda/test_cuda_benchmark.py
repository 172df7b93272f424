import json

import pytest
import torch
import typer

from benchmarks import cuda


def test_it_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(typer.Exit):
        cuda.main()
    assert "bench-cuda needs a GPU" in capsys.readouterr().err


def test_a_wrong_answer_fails_it(monkeypatch, tmp_path):
    case = cuda.Case("case", {"Eager": torch.abs, "Other": torch.neg}, (torch.ones(2),))
    monkeypatch.setattr(cuda, "PARTS", {"part": lambda *_: [case]})
    monkeypatch.setattr(cuda.measure, "LEAST_SECONDS", 0)
    with pytest.raises(typer.Exit):
        cuda.main("part", "cpu", output=tmp_path)
    assert [one["ok"] for one in json.loads((tmp_path / "cuda.json").read_text())["results"]] == [True, False]
    assert (tmp_path / "cuda.md").read_text().count("WRONG") == 1
