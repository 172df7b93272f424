import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.runtime.replay.pools import Allocation, Pools, place
from lampwork.support.pytorch import aten
from tests.engines import slow_with_inductor
from tests.serving.operators import LOG, halves, keep, mix, mixed

pytestmark = pytest.mark.both_machines
WIDTH = 16


class Tower(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + mixed(layer(F.layer_norm(x, (WIDTH,)))).tanh()
        return x


def serving(target, **options):
    defaults = {"split_ops": [mix, halves, keep], "replay_sizes": (1, 4), "dynamic": {"x": 0}, "fullgraph": True}
    return lw.compile(target, **defaults | options)


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def assert_serves(function, sizes=(4, 4, 4, 3, 1, 1), device="cpu", **options):
    """All the results are compared at the end, so one that a later call spoils shows."""
    fast, inputs = serving(function, **options), [torch.randn(size, WIDTH, device=device) for size in sizes]
    copies = [x.clone() for x in inputs]
    assert_close(([fast(x) for x in inputs], inputs), ([function(x) for x in copies], copies))
    return fast


@pytest.mark.parametrize(("replay", "count"), [("piecewise", 5), ("full", 1), ("none", 0)])
@slow_with_inductor
def test_a_size_is_recorded_once_and_then_replayed(replay, count, device):
    with lw.counters.expect(graphs=1, pieces=9, capturable_pieces=5, captures=2 * count, replays=3 * count):
        assert_serves(Tower().to(device), replay=replay, strict=True, device=device)


def test_equal_pieces_share_one_build():
    builds = []

    def backend(graph, examples):
        builds.append(graph)
        return graph.forward

    with lw.counters.expect(piece_compilations=13, captures=26):
        assert_serves(Tower(12), backend=backend)
    assert len(builds) == 3


@slow_with_inductor
def test_replay_is_never_stale(device):
    model, x = Tower().to(device), torch.randn(4, WIDTH, device=device)
    fast = serving(model)
    fast(x), fast(x)
    with lw.counters.expect(captures=0, graphs=0, replays=20):
        model.layers[1].weight.data.add_(1)
        assert_close(fast(x), model(x))
        model.load_state_dict(Tower().to(device).state_dict(), assign=True)
        assert_close(fast(x), model(x))
        with lw.forward_context(3):
            assert_close(fast(x), model(x))
        elsewhere = torch.randn(4 * WIDTH + 1, device=device)[1:].view(4, WIDTH).detach()
        assert_close(fast(elsewhere), model(elsewhere))


@slow_with_inductor
def test_nan_in_padding_rows_stays_there(device):
    model, x = Tower().to(device), torch.randn(4, WIDTH, device=device)
    fast, padded = serving(model), torch.cat([x[:3], torch.full((1, WIDTH), math.nan, device=device)])
    for _ in range(2):
        assert_close(fast(padded), model(padded), equal_nan=True)
        assert_close(fast(x), model(x))


@slow_with_inductor
def test_contexts_choose_whether_and_what_to_replay(device):
    fast, x = serving(Tower(1).to(device)), torch.randn(4, WIDTH, device=device)
    with lw.forward_context("outer", replay=False):
        with lw.counters.expect(captures=4, replays=2):
            for key in ("decode", "prefill", "decode"):
                with lw.forward_context(1, key=key):
                    fast(x)
        assert lw.get_forward_context().metadata == "outer"
    with lw.forward_context(1, replay=False), lw.counters.expect(captures=0, replays=0):
        fast(x)
    assert lw.get_forward_context().metadata is None


@slow_with_inductor
def test_a_recording_is_keyed_by_all_its_sizes_but_chosen_by_the_first(device):
    def function(other, x, y):
        return mixed(y).sum(0) + x * other

    fast = serving(function, dynamic={"y": 0, "x": 0})
    with lw.counters.expect(graphs=1, captures=4, replays=2):
        for rows, others in [(4, 2), (4, 7), (4, 2), (3, 4)]:
            call = (
                torch.randn(1, WIDTH, device=device),
                torch.randn(rows, WIDTH, device=device),
                torch.randn(others, WIDTH, device=device),
            )
            assert_close(fast(*call), function(*call))


@slow_with_inductor
def test_threads_replay_at_once(device):
    model = Tower().to(device)
    fast = serving(model)

    @torch.inference_mode()
    def work(number):
        for turn in range(30):
            x = torch.randn(4 if turn % 3 else 1, WIDTH, device=device)
            with lw.forward_context(number):
                assert_close(fast(x), model(x))

    with lw.counters.expect(graphs=1, captures=10), ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_playing_allocates_only_the_output(monkeypatch):
    fast, x, allocated = serving(Tower()), torch.randn(4, WIDTH), []
    fast(x), fast(x)
    allocate = aten.allocate_quickly
    monkeypatch.setattr(aten, "allocate_quickly", lambda *layout: allocated.append(layout) or allocate(*layout))
    fast(x)
    assert len(allocated) == 1


def test_recordings_share_one_pool_that_does_not_grow_with_depth():
    def pool_after(depth, sizes):
        lw.reset()
        Pools._shared.clear()  # other tests' recordings may be alive
        fast = serving(Tower(depth), replay_sizes=(1, 4, 64))
        for size in sizes * 2:
            fast(torch.randn(size, WIDTH))
        (pool,) = Pools.shared().idle
        return pool.memory.nbytes()

    largest = pool_after(3, [64])
    assert 0 < pool_after(3, [4]) < largest == pool_after(9, [1, 64, 4])


def test_tenants_that_meet_in_time_do_not_meet_in_memory():
    tenants = [
        Allocation(size, start, start + stay) for start, (size, stay) in enumerate([(100, 3), (10, 9), (70, 1)] * 4)
    ]
    assert place(tenants) < sum(tenant.size for tenant in tenants)
    for n, one in enumerate(tenants):
        for other in tenants[:n]:
            apart = one.offset >= other.offset + other.size or other.offset >= one.offset + one.size
            assert apart or other.end <= one.start


@slow_with_inductor
def test_what_an_operator_keeps_is_not_reused(device):
    def function(x):
        keep(x * 2)
        return x + 1

    fast, inputs = serving(function), [torch.randn(4, WIDTH, device=device) for _ in range(3)]
    LOG.clear()
    for x in inputs:
        fast(x)
    assert_close(LOG, [x * 2 for x in inputs])


def views_and_writes(x):
    y = x * 2
    first, second = y.chunk(2, -1)
    mix(first, second)
    first += second
    x -= 1
    return mixed(y)[:, ::2], y, first


def results_laid_out_otherwise(x):
    first, second = halves(x + 1, gain=3.0)
    first += second
    return halves(first)[0].cumsum(0) * len(x), x


def operators_side_by_side(x):
    out = torch.empty_like(x)
    mix(x, out), mix(out, x)
    return out


def sizes_between_pieces(x):
    doubled = torch.cat([x, x])
    rows = doubled.shape[0] + 1
    return mixed(doubled).sum(0) + torch.arange(rows, device=x.device)[:, None]


def sizes_from_data(x):
    kept = x[x[:, 0] > 0]
    return mixed(kept * 2).sum(0) + x


def modes_around_the_operator(x):
    with torch.autocast(x.device.type):
        y = mixed(x @ torch.eye(WIDTH, device=x.device)) @ torch.eye(WIDTH, device=x.device)
    return y, mixed(x) @ torch.eye(WIDTH, device=x.device)


def another_operator_inside_a_piece(x):
    return mixed(torch.special.i0(x * 0.5) + 1) * 2


def shapes_changed_in_place(x):
    y = mixed(x * 2)
    return mixed(y.t_().contiguous())


@pytest.mark.parametrize(
    "function",
    [
        views_and_writes,
        results_laid_out_otherwise,
        operators_side_by_side,
        sizes_between_pieces,
        sizes_from_data,
        modes_around_the_operator,
        another_operator_inside_a_piece,
        shapes_changed_in_place,
    ],
)
@slow_with_inductor
def test_what_passes_between_pieces(function, engine, device):
    left_to_torch = views_and_writes if engine.backend == "inductor" else another_operator_inside_a_piece
    assert_serves(function, strict=function is not left_to_torch, device=device)


@slow_with_inductor
def test_a_float_that_varies_reaches_every_piece(device):
    def function(x, gain):
        return mixed(x * gain) * (gain + 1)

    fast, x = serving(function, strict=True), torch.randn(4, WIDTH, device=device)
    for gain in (0.5, 0.25, 2.0, 3.0):
        assert_close(fast(x, gain), function(x, gain))
    assert lw.explain(fast).graphs == 2


@slow_with_inductor
def test_replay_needs_no_split_operator(device):
    with lw.counters.expect(pieces=1, captures=2, replays=3):
        assert_serves(Tower().to(device), split_ops=(), device=device)


@pytest.mark.parametrize("name", ["aten::softmax", "aten.softmax", torch.ops.aten.softmax.int, torch.ops.aten.softmax])
def test_splitting_at_an_operator_of_torchs(name):
    with lw.counters.expect(pieces=5, capturable_pieces=3):
        assert_serves(lambda x: torch.softmax((x * 2).softmax(-1) + x, 0) - 1, split_ops=[name], backend="eager")


@slow_with_inductor
def test_gradients_pass_through_pieces(device):
    with torch.inference_mode(False):
        model, x = (
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softmax(-1), nn.Linear(WIDTH, 2)).to(device),
            torch.randn(4, WIDTH, device=device),
        )
        fast = serving(model, split_ops=["aten::softmax"], dynamic=None)
        expected = torch.autograd.grad(model(x).sum(), model.parameters())
        with lw.counters.expect(pieces=3):
            for _ in range(2):
                assert_close(torch.autograd.grad(fast(x).sum(), model.parameters()), expected)


@slow_with_inductor
def test_some_sizes_get_a_static_build(engine, device):
    with lw.counters.expect(graphs=1, pieces=5, piece_compilations=9, captures=6):
        fast = assert_serves(Tower(2).to(device), compile_sizes=(1, 3), strict=True, device=device)
    if engine.backend == "native":
        assert all(f".rows = {rows}," in lw.explain(fast).source for rows in (1, 3))


@slow_with_inductor
def test_a_size_that_the_guards_rule_out_gets_no_build(device):
    with lw.counters.expect(piece_compilations=2):
        assert_serves(
            lambda x: x.view(2, -1, WIDTH).sum(0), sizes=(8, 6), compile_sizes=(6, 7), strict=True, device=device
        )


@slow_with_inductor
def test_an_error_in_an_operator_leaves_replay_right(device):
    model, x = Tower().to(device), torch.randn(4, WIDTH, device=device)
    fast = serving(model)
    for _ in range(3):
        with lw.forward_context("no number"), pytest.raises(TypeError):
            fast(x)
        assert_close(fast(x), model(x))


@slow_with_inductor
def test_torch_compile_takes_the_options_too(device):
    torch.compiler.reset()
    model, x = Tower(2).to(device), torch.randn(4, WIDTH, device=device)
    fast = torch.compile(model, backend="lampwork", options={"split_ops": [mix], "replay_sizes": [4]})
    with lw.counters.expect(pieces=5, captures=3, replays=3):
        assert_close([fast(x), fast(x)], [model(x)] * 2)


def test_a_check_that_fails_in_a_replayed_piece_leaves_replay_right():
    table = torch.randn(10, WIDTH)

    def function(x):
        return mixed(F.embedding(x, table)) + 1

    fast, ids = serving(function), torch.arange(4)
    for _ in range(3):
        assert_close(fast(ids), function(ids))
        with pytest.raises(IndexError):
            fast(ids + 8)


@slow_with_inductor
def test_autograd_hears_of_what_an_operator_writes(device):
    with torch.inference_mode(False), torch.no_grad():
        fast, x, out = (
            serving(lambda x, out: mix(x + 1, out)),
            torch.ones(4, WIDTH, device=device),
            torch.ones(4, WIDTH, device=device),
        )
        for _ in range(2):
            before = out._version
            fast(x, out)
            assert out._version > before
