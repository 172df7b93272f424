"""Beside an accelerator, a graph is stored and dispatched as it is without one."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import lampwork as lw

pytestmark = pytest.mark.usefixtures("accelerator")
X = torch.randn(2, 8)
STREAMS_AT_THE_START = """
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
def backend(graph, _):
    print(len(InstructionTranslator.current_tx().symbolic_stream_state.cur_stream_stack))
    return graph
torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
"""


@pytest.fixture(autouse=True)
def _fresh_start():
    lw.reset()
    with torch.no_grad():
        yield


def test_dynamo_believes_it_here_and_in_a_new_process(capsys):
    exec(STREAMS_AT_THE_START, {})
    assert capsys.readouterr().out == "1\n"
    assert subprocess.check_output([sys.executable, "-c", STREAMS_AT_THE_START], text=True) == "1\n"


def test_our_own_dispatcher_takes_the_calls():
    fast = lw.compile(model := torch.nn.Linear(8, 8).eval())
    assert_close(fast(X), model(X))
    assert "dispatched by Dynamo" not in str(lw.explain(fast))


def test_another_machine_gets_the_graph_from_redis(redis_url, tmp_path):
    model = torch.nn.Linear(8, 8).eval()
    for name, traces in (("first", 1), ("second", 0)):
        fast = lw.compile(model, cache_dir=tmp_path / name, remote=redis_url, remote_secret=b"secret")
        with lw.counters.expect(traces=traces):
            assert_close(fast(X), model(X))


def test_code_that_uses_a_stream_runs_in_python():
    stream = torch.Stream(device="cpu")

    def function(x):
        return x * 2 + (stream.device.type == "cpu")

    assert_close(lw.compile(function)(X), function(X))
    with pytest.raises(lw.UnsupportedError, match="uses a stream or an event"):
        lw.compile(function, fullgraph=True)(X)
