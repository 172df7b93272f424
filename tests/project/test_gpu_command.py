import pytest
import torch
import typer

from benchmarks import gpu, gpu_cases

ROW = '{"case": "first", "engine": "Eager", "ms": [2], "speedup": 1, "first_s": 0, "error": 0, "ok": true}'
TESTS = """
import os, pytest
def test_fails(): assert "left" == "right"
def test_crashes(): os.abort()
def test_is_skipped(): pytest.skip("no flash-attn")
def test_passes(): assert True
"""


def test_it_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(typer.Exit):
        gpu.main()
    assert "needs a GPU" in capsys.readouterr().err


def test_an_engine_that_raises_or_is_wrong_does_not_stop_the_others(monkeypatch):
    engines = {"Eager": torch.abs, "Raises": torch.det, "Wrong": torch.neg, "Right": torch.relu}
    monkeypatch.setattr(gpu_cases.measure, "LEAST_SECONDS", 0)
    results = list(gpu_cases.measure_case(gpu_cases.Case("case", engines, (torch.ones(2),)), torch.device("cpu"), 1))
    assert {one["engine"] for one in results if not one["ok"]} == {"Raises", "Wrong"}
    table = gpu.as_table(results)
    assert (len(results), table.count("WRONG"), table.count("FAILED")) == (4, 1, 1)


@pytest.mark.parametrize(
    ("then", "ending"), [("os.abort()", "ended with status -6"), ("signal.pause()", "was stopped")]
)
def test_a_part_that_crashes_or_hangs_keeps_what_it_measured(then, ending):
    outcome = gpu.run_benchmark(["-c", f"import os, signal; print('{ROW}', flush=True); {then}"], gpu.GRACE_SECONDS + 3)
    assert not outcome.ok
    assert "| first | Eager" in outcome.text
    assert ending in outcome.text


def test_the_tests_go_on_past_a_failure_and_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "usable_cores", lambda: 1)
    (tmp_path / "test_some.py").write_text(TESTS)
    outcome = gpu.run_tests([str(tmp_path), "--rootdir", str(tmp_path)], 300)
    assert not outcome.ok
    assert outcome.text.startswith("1 passed, 2 failed, 1 skipped.")
    assert all(part in outcome.text for part in ("1 skipped: no flash-attn", "'left' == 'right'", "test_crashes"))
