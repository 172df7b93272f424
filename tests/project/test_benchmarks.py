"""The benchmarks' own arithmetic: a published figure is only as good as this."""

import json
import math
import sys

import pytest
import torch
import typer

from benchmarks import measure, output
from benchmarks.results import Comparison, Result
from benchmarks.worker import Worker, WorkerError


def result(ms, seconds=1.0, **fields):
    start = {"seconds": seconds, "weight_bytes": 8e6, "growth_bytes": {}, "call_peak_bytes": None}
    return Result(cold=start, warm=start, rounds_ms=[0.9 * ms, ms, 1.1 * ms], **fields)


@pytest.fixture
def comparison():
    comparison = Comparison(["small", "large"], ["eager", "inductor", "lampwork"], cold_starts=True)
    comparison.results["small"] = {"eager": result(2), "inductor": result(1, 9), "lampwork": result(1)}
    comparison.results["large"] = {"eager": result(80), "inductor": result(10, 4), "lampwork": result(10)}
    return comparison


def test_means_are_geometric(comparison):
    means = comparison.as_json()["mean_speedup_over"]
    assert means["steady"] == pytest.approx({"eager": 4, "inductor": 1})
    assert means["cold"] == pytest.approx({"inductor": 6})
    assert "80.00 ±10%" in comparison.as_markdown()
    assert comparison.as_chart().count(">8.0</text>") == 2


@pytest.mark.parametrize("failed", [result(7, relative_error=math.inf), Result(crash="exited with status -11")])
def test_a_failed_run_gives_no_figure_and_no_mean(comparison, failed, tmp_path):
    comparison.results["large"]["lampwork"] = failed
    machine = output.describe_machine("baseline", threads=2)
    output.publish(tmp_path / "compare", machine, comparison.as_markdown(), comparison.as_json())

    written = json.loads((tmp_path / "compare.json").read_text(), parse_constant=pytest.fail)
    assert written["mean_speedup_over"]["steady"] == {"eager": None, "inductor": None}
    assert written["failures"] == [f"large on Lampwork: {failed.failure}"]
    assert "7.00" not in (tmp_path / "compare.md").read_text()


def test_relative_error_is_not_fooled_by_nan_or_broadcasting():
    expected = torch.tensor([4.0, 4.0])
    assert measure.relative_error(torch.tensor([4.0, 5.0]), expected) == 0.25
    assert measure.relative_error(torch.tensor([4.0, math.nan]), expected) == math.inf
    assert measure.relative_error(torch.tensor([4.0]), expected) == math.inf


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_copy_of_the_weights_shows_in_memory():
    layer = torch.nn.Linear(4096, 4096, bias=False)
    size = measure.page_in_weights(torch.nn.Sequential(layer, layer))
    before = measure.resident_bytes()["anonymous"]
    copy = layer.weight.clone()
    assert size == copy.nbytes
    assert measure.resident_bytes()["anonymous"] - before == pytest.approx(size, rel=0.25)
    assert measure.peak_bytes(layer.weight.clone) in (None, pytest.approx(size, rel=0.25))


def test_a_worker_that_dies_points_to_its_log(tmp_path):
    worker = Worker("absent", "eager", threads=1, cpu_target="auto", cache=tmp_path, folder=tmp_path)
    with worker, pytest.raises(WorkerError, match="status 1; see .*absent-eager.log"):
        worker.ask("first_call")
    assert "unknown workload 'absent'" in worker.log.read_text()


def test_an_unknown_name_lists_the_choices():
    assert output.chosen("b, a,b", ["a", "b"], "--models") == ["b", "a"]
    with pytest.raises(typer.BadParameter, match="'c'; choose from a, b"):
        output.chosen("a,c", ["a", "b"], "--models")
