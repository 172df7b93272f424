"""The stand-in behaves as a GPU does, and rejects what PyTorch's documentation of CUDA graphs forbids."""

import contextlib

import pytest
import torch

from tests.runtime.replay.stand_in import Cuda, Violation
from tests.serving.operators import LOG, mixed


def square(x):
    return x.view(2, 2) @ x.view(2, 2)


class Session:
    def __init__(self, monkeypatch):
        self.cuda, self.x = Cuda().install(monkeypatch), torch.ones(4)
        self.side, self.pool = self.cuda.Stream(), self.cuda.graph_pool_handle()

    def warm_up(self, waits_before=True, waits_after=True):
        if waits_before:
            self.side.wait_stream(self.cuda.default)
        with self.cuda.stream(self.side):
            self.x * 2, square(self.x)
        if waits_after:
            self.cuda.default.wait_stream(self.side)
        return self

    def capture(self, function=lambda x: x * 2, stream=None, mode="thread_local"):
        graph = self.cuda.CUDAGraph()
        with self.cuda.stream(stream or self.side):
            graph.capture_begin(self.pool, mode)
            try:
                self.result = function(self.x)
            finally:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
        return graph


def test_a_capture_computes_nothing_and_a_replay_uses_its_addresses(monkeypatch):
    session = Session(monkeypatch).warm_up()
    graph, x = session.capture(), session.x
    assert session.result.isnan().all()
    session.x = torch.zeros(4)
    x.fill_(3)
    graph.replay()
    assert session.result.tolist() == [6] * 4


def test_a_pool_reuses_only_what_no_tensor_owns(monkeypatch):
    session = Session(monkeypatch).warm_up()
    graphs, first = [session.capture()], session.result
    graphs.append(session.capture())
    address = session.result.data_ptr()
    del session.result
    graphs.append(session.capture())
    assert session.result.data_ptr() == address != first.data_ptr()


def test_an_operators_python_runs_at_the_capture_alone(monkeypatch):
    session = Session(monkeypatch).warm_up()
    session.side.wait_stream(session.cuda.default)
    with session.cuda.stream(session.side):
        mixed(session.x)
    session.cuda.default.wait_stream(session.side)
    graph, calls = session.capture(mixed), len(LOG)
    session.x[0] = 5
    graph.replay()
    assert (session.result.tolist(), len(LOG)) == ([1, 1, 1, 5], calls)


def replay_after_another_graph_is_gone(session):
    graph = session.warm_up().capture(square)
    session.capture()
    graph.replay()


def replay_on_two_streams(session):
    graph = session.warm_up().capture()
    graph.replay()
    with session.cuda.calling_on(session.cuda.Stream()):
        graph.replay()


def capture_after_the_last_graph_is_gone(session):
    session.warm_up().capture()
    session.capture()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: s.capture(), Violation, "not warmed up"),
        (lambda s: s.warm_up().capture(stream=s.cuda.Stream()), Violation, "not warmed up on this stream"),
        (lambda s: s.warm_up(waits_before=False), Violation, "made its inputs"),
        (lambda s: s.warm_up(waits_after=False).capture().replay(), Violation, "a warm-up"),
        (lambda s: s.warm_up().capture(stream=s.cuda.default), RuntimeError, "default"),
        (lambda s: s.warm_up().capture(lambda x: x[0].item()), RuntimeError, "not permitted"),
        (lambda s: s.warm_up().capture(lambda x: x.tolist()), RuntimeError, "tolist is not permitted"),
        (lambda s: s.warm_up().capture(lambda x: x.numpy()), RuntimeError, "numpy is not permitted"),
        (lambda s: s.warm_up().capture(lambda x: x.cpu()), RuntimeError, "cpu is not permitted"),
        (lambda s: s.warm_up().capture(lambda x: x.equal(x)), RuntimeError, "not permitted"),
        (lambda s: s.warm_up().capture(lambda x: x.nonzero()), RuntimeError, "not permitted"),
        (lambda s: s.warm_up().capture(lambda x: x[x.view(torch.bool)[:4]]), RuntimeError, "not permitted"),
        (lambda s: s.warm_up().capture(torch.ops._c10d_functional.wait_tensor), Violation, "would hang"),
        (replay_after_another_graph_is_gone, Violation, "workspace that was freed"),
        (lambda s: s.warm_up().capture(lambda x: s.cuda.synchronize()), RuntimeError, "not permitted"),
        (lambda s: s.warm_up().capture(mode="global"), Violation, "another thread"),
        (lambda s: s.cuda.CUDAGraph().replay(), RuntimeError, "cannot be replayed"),
        (replay_on_two_streams, Violation, "the last replay"),
        (capture_after_the_last_graph_is_gone, Violation, "given up"),
    ],
)
def test_what_it_rejects(monkeypatch, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(Session(monkeypatch))
