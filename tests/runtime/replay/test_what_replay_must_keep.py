"""Workspaces, writes and collectives under CUDA graphs: on the stand-in, and on a GPU where there is one."""

import functools
import gc
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch.distributed import _functional_collectives as collectives
from torch.testing import assert_close

import lampwork as lw
from lampwork.runtime.replay import by_size, cuda_recorder
from lampwork.runtime.replay.cuda_device import Gpu
from lampwork.support.errors import PerformanceWarning
from lampwork.support.pytorch.cuda_graphs import clear_cublas_workspaces, unversioned_writes
from tests.engines import Engine
from tests.runtime.replay import stand_in
from tests.runtime.replay.test_replay import WIDTH, Tower, assert_serves, serving
from tests.serving.operators import mixed

pytestmark = pytest.mark.filterwarnings("error::lampwork.PerformanceWarning")

ON_A_GPU = [pytest.param(Engine(backend, "cuda"), marks=pytest.mark.cuda) for backend in ("eager", "inductor")]


@pytest.fixture(params=[Engine("eager", "cpu"), *(ON_A_GPU if torch.cuda.is_available() else ())], ids=str)
def engine(request):
    return request.param


@pytest.fixture(autouse=True)
def replays(device, monkeypatch):
    """It gains an entry each time that a CUDA graph is replayed."""
    kind, seen = torch.cuda.CUDAGraph, []
    if device == "cpu":
        kind, gpu = stand_in.Graph, Gpu(torch.device("cpu"), stand_in.Cuda().install(monkeypatch))
        monkeypatch.setattr(by_size, "recorder_for", lambda _: functools.partial(cuda_recorder.record_on_cuda, gpu))
    play = kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: seen.append(None) or play(graph))
    with torch.inference_mode():
        yield seen


# cuBLAS's workspaces


@pytest.mark.parametrize("event", ["a recording is evicted", "Inductor captures"])
def test_a_recording_outlives_the_workspaces(device, replays, monkeypatch, event):
    monkeypatch.setattr(by_size, "MOST_RECORDINGS", 2)
    model, x = Tower(1).to(device), torch.randn(4, WIDTH, device=device)
    fast = serving(model)
    for key in range(3 if event == "a recording is evicted" else 2):
        with lw.forward_context(key=key):
            fast(x)
    if event == "Inductor captures":
        clear_cublas_workspaces()
    gc.collect()
    torch.cuda.empty_cache()
    with lw.forward_context(key=1):
        assert_close(fast(x), model(x))
    assert len(replays) == 2


def test_no_workspace_is_left_in_the_pool(monkeypatch):
    cuda = stand_in.Cuda().install(monkeypatch)
    gpu, x = Gpu(torch.device("cpu"), cuda), torch.ones(2, 2)
    gpu.warm_up(lambda: [x @ x], ())
    with gpu.capturing():
        x @ x
    assert all(tenant.expired() for _, _, tenant in cuda.pools[0].blocks)


# Writes that bump no version

LIBRARY = torch.library.Library("replay_tests", "FRAGMENT")
LIBRARY.define("count(Tensor x, Tensor(a!) cache) -> ()")
LIBRARY.define("count_each(Tensor x, *, Tensor(a!)[] caches) -> ()")
LIBRARY.define("total(Tensor x) -> Tensor")
operators = torch.ops.replay_tests


def _count_each(x, *, caches):
    for cache in caches:
        cache.data.add_(x[0])


def _total(x):
    dist.all_reduce(result := x.clone())
    return result


LIBRARY.impl("count", lambda x, cache: _count_each(x, caches=[cache]), "CompositeExplicitAutograd")
LIBRARY.impl("count_each", _count_each, "CompositeExplicitAutograd")
LIBRARY.impl("total", _total, "CompositeExplicitAutograd")
LIBRARY.impl("total", torch.empty_like, "Meta")

WRITES = {
    "packet": lambda x, cache: operators.count(x, cache),
    "overload, by keyword": lambda x, cache: operators.count.default(x, cache=cache),
    "list": lambda x, cache: operators.count_each(x, caches=[cache]),
    "view": lambda x, cache: operators.count(x, cache[1]),
    "data": lambda x, cache: cache.data.add_(x[0]),
    "running statistics": lambda x, cache: F.batch_norm(x, cache[0], torch.ones_like(cache[0]), training=True),
}


def assert_writes_as_eager(function, device, **options):
    fast, x = serving(function, **options), torch.randn(4, WIDTH, device=device)
    ours, eagers = (torch.zeros(2, WIDTH, device=device) for _ in range(2))
    for _ in range(4):
        assert_close((fast(x, ours), ours), (function(x, eagers), eagers))


@pytest.mark.parametrize("mode", ["piecewise", "full"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_that_bumps_no_version_is_copied_back(device, replays, write, mode):
    def function(x, cache):
        write(mixed(x * 2), cache)
        return x + 1

    assert_writes_as_eager(function, device, replay=mode)
    assert len(replays) == (3 if mode == "full" else 6)


def test_a_split_operator_that_writes_to_a_view_from_another_piece(device, replays):
    def function(x, cache):
        operators.count(x * 2, cache[1])
        return x + 1

    assert_writes_as_eager(function, device, replay="full", split_ops=[operators.count])
    assert len(replays) == 3


def test_an_argument_that_an_operator_only_reads_may_share_memory(device, replays):
    """A piece that wrote to either would not be replayed."""

    def function(x, other, cache):
        operators.count(x, cache)
        return other + 1

    fast, whole = serving(function), torch.ones(8, WIDTH, device=device)
    cache = torch.zeros(WIDTH, device=device)
    for _ in range(3):
        fast(whole[:4], whole[4:], cache)
    assert (cache.tolist(), len(replays)) == ([3] * WIDTH, 2)


def test_a_triton_kernel_may_write_to_any_argument_also_inside_a_subgraph():
    def graph_that_calls(target, arguments, root):
        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        call = graph.call_function(target, *arguments(graph, x))
        graph.output(())
        return torch.fx.GraphModule(root, graph), call, x

    inner, call, x = graph_that_calls(triton_kernel_wrapper_mutation, lambda _, x: ((), {"kwargs": {"out": x}}), {})
    assert unversioned_writes(call) == [x]
    wrap = torch.ops.higher_order.wrap
    _, call, x = graph_that_calls(wrap, lambda graph, x: ((graph.get_attr("body"), x), {}), {"body": inner})
    assert x in unversioned_writes(call)


if torch.cuda.is_available():
    import triton
    import triton.language as tl

    @triton.jit
    def add_row(x, cache, width: tl.constexpr):
        places = tl.arange(0, width)
        tl.store(cache + places, tl.load(cache + places) + tl.load(x + places))

    @pytest.mark.parametrize("engine", ON_A_GPU, ids=str, indirect=True)
    def test_what_a_triton_kernel_writes_is_copied_back(device, replays):
        def function(x, cache):
            add_row[(1,)](x, cache, WIDTH)
            return x + 1

        assert_writes_as_eager(function, device)
        assert len(replays) == 3


# Collectives


@pytest.fixture
def group(device, monkeypatch):
    """Of this process alone. On a GPU, destroying it hangs if a graph that holds one of its collectives is alive."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo" if device == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("mode", ["piecewise", "full"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_collective_stays_live_between_two_replays(device, replays, group, mode, in_place):
    def function(x):
        if not in_place:
            return collectives.all_reduce(x * 2, "sum", group) + 1
        dist.all_reduce(y := x * 2)
        return y + 1

    assert_serves(function, sizes=(4, 4, 4), device=device, replay=mode)
    assert len(replays) == 4


def test_a_piece_whose_operator_calls_a_collective_is_not_captured(device, replays, group):
    with pytest.warns(PerformanceWarning, match="calls a collective"):
        assert_serves(lambda x: mixed(operators.total(x * 2)) + 1, sizes=(4, 4, 4), device=device)
    assert len(replays) == 2
