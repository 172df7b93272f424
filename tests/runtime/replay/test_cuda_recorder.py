"""The CUDA recorder, on a stand-in for `torch.cuda`. With a GPU, tests/serving runs it on the real thing."""

import functools
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.runtime.replay import by_size, cuda_recorder
from lampwork.runtime.replay.cuda_device import Gpu
from lampwork.support.errors import PerformanceWarning
from tests.agreement import assert_same
from tests.runtime.replay import test_replay as on_cpu
from tests.runtime.replay.stand_in import Cuda
from tests.runtime.replay.test_replay import WIDTH, Tower, assert_serves, serving
from tests.serving.operators import LOG, keep, mix, mixed

pytestmark = pytest.mark.filterwarnings("error::lampwork.PerformanceWarning")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    stand_in = Cuda().install(monkeypatch)
    gpu = Gpu(torch.device("cpu"), stand_in)
    monkeypatch.setattr(by_size, "recorder_for", lambda _: functools.partial(cuda_recorder.record_on_cuda, gpu))
    with lw.options(backend="eager"), torch.inference_mode():
        yield stand_in


@pytest.mark.parametrize(("mode", "count"), [("piecewise", 5), ("full", 1)])
def test_what_is_counted_is_what_is_captured_and_replayed(cuda, mode, count):
    with lw.counters.expect(captures=2 * count, replays=3 * count):
        assert_serves(Tower(), replay=mode)
    assert (cuda.captures, cuda.replays, len(cuda.pools)) == (2 * count, 3 * count, 1)


def test_a_live_operator_runs_once_a_call():
    fast = serving(Tower(2))
    LOG.clear()
    for number in range(3):
        with lw.forward_context(number):
            fast(torch.randn(4, WIDTH))
    assert LOG == [0, 0, 1, 1, 2, 2]


def views_of_an_argument(x):
    y = mixed(x * 2)
    return x[:, 1:], x.view(torch.int32), (y + 1).t(), x.add_(y)


def an_operator_that_returns_a_view(x):
    y = (x * 2).flatten()
    return (mixed(x + 1) + 3).sin().flatten() + y


def broadcast_between_pieces(x):
    row = x.sum(0).expand(3, -1)
    return row, mixed(x).sum(0) + row


@pytest.mark.parametrize(
    ("function", "replays"),
    [
        (on_cpu.views_and_writes, 2),  # one piece writes to what it also reads through a copy
        (on_cpu.results_laid_out_otherwise, 3),
        (on_cpu.operators_side_by_side, 1),
        (on_cpu.sizes_between_pieces, 2),
        (on_cpu.sizes_from_data, 0),
        (on_cpu.modes_around_the_operator, 3),
        (views_of_an_argument, 2),
        (an_operator_that_returns_a_view, 4),
        (broadcast_between_pieces, 2),
    ],
)
def test_what_passes_between_pieces(cuda, function, replays):
    fast = serving(function, split_ops=[mix, on_cpu.halves, "aten::flatten"], replay_sizes=[4])
    ours = [torch.randn(5, WIDTH)[n % 2 :][:4].detach() for n in range(3)]
    eagers = [torch.empty(5, WIDTH)[n % 2 :][:4].copy_(x) for n, x in enumerate(ours)]
    assert_same(([fast(x) for x in ours], ours), ([function(x) for x in eagers], eagers))
    assert cuda.replays == 2 * replays


def test_what_an_operator_keeps_is_not_reused(cuda):
    fast, inputs = serving(lambda x: (keep(x * 2), x + 1)[1]), [torch.randn(4, WIDTH) for _ in range(3)]
    LOG.clear()
    for x in inputs:
        fast(x)
    assert_close(LOG, [x * 2 for x in inputs])
    assert cuda.replays == 4


def test_arguments_that_come_to_overlap(cuda):
    def function(x, y):
        x += 1
        return mixed(x + y)

    fast = serving(function)
    for start in (4, 4, 2, 2, 4):
        ours, eagers = (torch.arange(8.0 * WIDTH).view(8, WIDTH) for _ in range(2))
        calls = [(whole[:4], whole[start:][:4] if start == 2 else whole[4:].clone()) for whole in (ours, eagers)]
        assert_close((fast(*calls[0]), ours), (function(*calls[1]), eagers))
    assert cuda.replays == 2


def test_weights_are_read_where_they_lie(cuda):
    model, x = Tower(1), torch.randn(4, WIDTH)
    fast = serving(model)
    fast(x)
    model.layers[0].weight.data.add_(1)
    assert_close(fast(x), model(x))
    assert cuda.captures == 2
    model.load_state_dict(Tower(1).state_dict(), assign=True)
    assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert (cuda.captures, cuda.replays) == (4, 4)


def test_a_written_buffer_changes_once_a_call_and_autograd_hears(cuda):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return x + self.count.add_(1)

    with torch.inference_mode(False), torch.no_grad():
        fast = serving(model := Counting())
        assert [int(fast(torch.zeros(4, 1))[0]) for _ in range(3)] == [1, 2, 3]
    assert (cuda.replays, model.count._version >= 3) == (2, True)


def test_repeated_blocks_are_captured_once_each(cuda):
    model, x = nn.Sequential(*(Tower(1) for _ in range(3))), torch.randn(4, WIDTH)
    expected = model(x)
    lw.compile_repeated_blocks(model, Tower, split_ops=[mix], replay_sizes=[4])
    assert_close([model(x) for _ in range(3)], [expected] * 3)
    assert (cuda.captures, cuda.replays) == (6, 12)


def test_weights_that_keep_moving_stop_being_captured(cuda, monkeypatch):
    monkeypatch.setattr(cuda_recorder, "MOST_PLACEMENTS", 2)
    models, x = [Tower(1) for _ in range(3)], torch.randn(4, WIDTH)
    expected = nn.Sequential(*models)(x)
    model = lw.compile_repeated_blocks(nn.Sequential(*models), Tower, split_ops=[mix], replay_sizes=[4])
    with pytest.warns(PerformanceWarning, match="have been in 2 places"):
        assert_close(model(x), expected)
    assert cuda.captures == 4


def test_the_pool_does_not_grow_with_depth_or_smaller_sizes(cuda):
    sizes, models = [], []
    for depth, rows in [(3, 64), (9, 64), (9, 4)]:
        models.append(serving(Tower(depth), replay_sizes=[rows]))
        models[-1](torch.randn(rows, WIDTH))
        sizes.append(cuda.pools[0].size)
    assert 0 < sizes[0] == sizes[1] == sizes[2]


def test_a_piece_that_cannot_be_captured_runs_as_usual(cuda):
    def waiting(graph, examples):
        return lambda *inputs: (inputs[-1].sum().item(), graph(*inputs))[1] if "sin" in graph.code else graph(*inputs)

    with pytest.warns(PerformanceWarning, match="capture failed.*not permitted"):
        assert_serves(lambda x: mixed(mixed(x * 2).sin()) + 1, sizes=(4, 4, 4), backend=waiting)
    assert cuda.replays == 4


def test_an_error_in_an_operator_leaves_replay_right(cuda):
    model, x = Tower(1), torch.randn(4, WIDTH)
    fast = serving(model)
    for _ in range(3):
        with lw.forward_context("no number"), pytest.raises(TypeError):
            fast(x)
        assert_close(fast(x), model(x))
    assert cuda.replays == 2 * 3


def test_gradients_are_not_captured(cuda):
    with torch.inference_mode(False):
        model, x = nn.Linear(WIDTH, 2), torch.randn(4, WIDTH)
        fast, expected = serving(model, dynamic=None), torch.autograd.grad(model(x).sum(), model.parameters())
        for _ in range(2):
            assert_close(torch.autograd.grad(fast(x).sum(), model.parameters()), expected)
    assert cuda.captures == 0


def test_calls_on_other_streams_wait_their_turn(cuda):
    model, x = Tower(1), torch.randn(4, WIDTH)
    fast = serving(model)
    for _ in range(3):
        with cuda.calling_on(cuda.Stream()):
            assert_close(fast(x), model(x))
    assert cuda.replays == 4


def test_a_thread_that_finds_the_pool_in_use_runs_without_it(cuda):
    class Interrupting(float):
        """As the context's metadata, it has another thread make a whole call in the middle of a replay."""

        def __bool__(self):
            thread = threading.Thread(target=torch.inference_mode()(lambda: results.append(fast(other))))
            thread.start()
            thread.join()
            return False

    model, x, other, results = Tower(1), torch.randn(4, WIDTH), torch.randn(4, WIDTH), []
    fast = serving(model)
    fast(x)
    with lw.forward_context(Interrupting()):
        results.append(fast(x))
    assert_close(results, [model(other), model(x)])
    assert cuda.replays == 2


def test_a_device_is_shared_while_anything_uses_it(cuda, monkeypatch):
    for name in ("Stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    first, second = (Gpu.shared(torch.device("cuda", n)) for n in range(2))
    assert Gpu.shared(torch.device("cuda", 0)) is first is not second
    first = weakref.ref(first)
    gc.collect()
    assert first() is None
