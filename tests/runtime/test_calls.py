"""A program at run time: its weights, threads, forks, memory and failures."""

import gc
import multiprocessing
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def network():
    return nn.Sequential(nn.Linear(64, 300), nn.GELU(), nn.LayerNorm(300), nn.Dropout(), nn.Linear(300, 64)).eval()


def test_changes_take_effect_at_the_next_call():
    model, x = network(), torch.randn(9, 64)
    fast = lw.compile(model, fullgraph=True, strict=True)
    changes = [
        (1, lambda: None),
        (0, lambda: model[0].weight.data.add_(0.01)),
        (0, lambda: model.load_state_dict(network().state_dict(), assign=True)),
        (1, lambda: setattr(model[2], "eps", 0.5)),
        (1, lambda: model[1].register_forward_hook(lambda module, args, y: y * 2)),
        (1, model.train),
    ]
    for graphs, change in changes:
        change()
        with lw.counters.expect(graphs=graphs):
            results = [(torch.manual_seed(1), call(x))[1] for call in (fast, model)]
        assert_close(*results)


@pytest.mark.usefixtures("two_threads")
def test_eight_threads_from_the_first_call_on():
    model, start = network(), threading.Barrier(8)
    fast = lw.compile(model, strict=True)

    @torch.no_grad()
    def work(x):
        expected = model(x)
        start.wait()
        for _ in range(25):
            assert_close(fast(x), expected)

    with lw.counters.expect(graphs=1), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, torch.randn(8, 70, 64)))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_on_threads_of_its_own():
    """Torch's own threads would hang there, so the child leaves the comparison to NumPy."""
    fast, x = lw.compile(network(), strict=True), torch.randn(70, 64)
    expected = fast(x).numpy()

    def child():
        assert all((fast(x).numpy() == expected).all() for _ in range(50))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=60)
    assert process.exitcode == 0


@pytest.mark.usefixtures("two_threads")
def test_a_failed_check_among_threads_leaves_the_next_call_right():
    def function(table, ids):
        return (table @ table)[ids].tanh() @ table

    fast, table, ids = lw.compile(function, strict=True), torch.randn(200, 200) / 20, torch.randint(200, (999,))
    for place in range(0, 999, 37):
        with pytest.raises(IndexError, match="size 200"):
            fast(table, ids.index_fill(0, torch.tensor(place), 200))
        assert_close(fast(table, ids), function(table, ids))


def test_memory_is_flat_over_many_calls():
    fast, x = lw.compile(lambda x: x.softmax(0) @ x, strict=True), torch.ones(4, 4)
    fast(x)
    blocks = sys.getallocatedblocks()
    for _ in range(100_000):
        fast(x)
    gc.collect()
    assert sys.getallocatedblocks() - blocks < 1000


@pytest.mark.parametrize("trains", [False, True])
def test_deleting_a_model_frees_its_weights(trains):
    fast = lw.compile(network().train(trains), strict=True)
    with torch.set_grad_enabled(trains):
        result = fast(torch.randn(3, 64)).sum()
        if trains:
            result.backward()
    weights = list(map(weakref.ref, fast.parameters()))
    del fast, result
    gc.collect()
    assert [weight() for weight in weights] == [None] * 6


@pytest.mark.parametrize("function", [lambda x: (x.cumsum(0) * 2).cumsum(1)[0, 0], torch.exp], ids=["arena", "output"])
def test_an_allocation_that_fails_raises(function):
    fast = lw.compile(function, strict=True, dynamic=True)
    with pytest.raises(RuntimeError, match="memory"):
        fast(torch.ones(1, 1).expand(1 << 24, 1 << 24))
    small = torch.ones(1, 1).expand(3, 4)
    assert_close(fast(small), function(small))


def test_a_storage_resized_to_zero_is_refused():
    fast, x = lw.compile(torch.exp, strict=True), torch.ones(5)
    fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        fast(x)


def test_positions_beyond_32_bits():
    """The pages of this tensor are only reserved, until they are touched."""
    x = torch.empty(2**31 + 2**20, dtype=torch.uint8)
    x[-4:], x[:: 2**29] = torch.tensor([1, 2, 3, 4]), 9

    def function(x, places):
        x[places[0]] += 10
        return x[places], x[:: 2**29] + 1, x.view(-1, 2**20)[-1, -4:] * 2

    taken, strided, last = lw.compile(function, strict=True)(x, torch.tensor([len(x) - 1, 2**31, -3]))
    assert (taken.tolist(), strided.tolist(), last.tolist()) == ([14, 9, 2], [10] * 5, [2, 4, 6, 28])


@pytest.mark.parametrize(("cc", "message"), [("/no/such/cc", "apt install gcc"), ("false", "source was kept at")])
def test_a_missing_or_failing_compiler(cc, message):
    with pytest.raises(lw.ToolchainError, match=message):
        lw.compile(torch.exp, cc=cc)(torch.ones(3))


def test_a_built_program_comes_from_the_cache():
    x = torch.ones(3, 64)
    lw.compile(network())(x)
    lw.reset()
    with lw.counters.expect(graphs=1, cc_runs=0):
        lw.compile(network())(x)


def test_an_unwritable_cache_warns_once_and_works(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(Warning, match="cache") as caught:
        for function in (torch.exp, torch.sin):
            assert_close(
                lw.compile(function, cache_dir=tmp_path / "file" / "cache")(torch.ones(3)), function(torch.ones(3))
            )
    assert len(caught) == 1
