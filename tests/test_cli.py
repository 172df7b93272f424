import json
import math

import pytest
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import demo
from lampwork.cli.app import app


@pytest.fixture(autouse=True)
def brief_demo(monkeypatch):
    monkeypatch.setattr(demo, "ROUNDS", 1)
    monkeypatch.setattr(demo, "CALLS", 1)
    monkeypatch.setattr(demo, "LAYERS", 1)
    lw.reset()


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_demo_runs_natively_and_agrees():
    outcome = run("demo", "--json")
    assert outcome.exit_code == 0, outcome.output
    result = json.loads(outcome.stdout)
    assert result["relative_error"] < 1e-4
    assert result["kernels"] > 0
    assert result["fallback_ops"] == []
    assert result["speedup"] == pytest.approx(result["eager_ms"] / result["compiled_ms"])


@pytest.mark.parametrize(
    ("factor", "status", "verdict"), [(1.0, 0, "agrees"), (1.001, 1, "DIFFERS"), (math.nan, 1, "DIFFERS")]
)
def test_the_demo_checks_the_result(factor, status, verdict):
    def scaling_backend(graph, example_inputs):
        return lambda *inputs: [output * factor for output in graph(*inputs)]

    with lw.options(backend=scaling_backend):
        outcome = run("demo")
    assert outcome.exit_code == status
    assert verdict in outcome.stdout
    assert "Speed-up" in outcome.stdout


@pytest.mark.parametrize(("variable", "cause"), [("LAMPWORK_CPU_TARGET", "must be one of"), ("LAMPWORK_CC", "Install")])
def test_a_bad_setting_is_a_message_and_status_2(monkeypatch, variable, cause):
    monkeypatch.setenv(variable, "no-such-thing")
    outcome = run("demo")
    assert outcome.exit_code == 2
    assert "no-such-thing" in outcome.stderr
    assert cause in outcome.stderr
