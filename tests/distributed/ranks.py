"""What each rank runs under torchrun. Every case is a test of `test_two_ranks.py`, and all share one launch."""

import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lampwork as lw
from examples import data_parallel, tensor_parallel
from tests.versions import SINGLE

CASES = {}
STRICTLY = {"fullgraph": True, "strict": True}


def case(function):
    CASES[function.__name__] = function
    return function


def own(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(dist.get_rank()))


def grown(counter, action):
    """By how much on each rank."""
    before, everyones = getattr(lw.counters, counter), [None, None]
    action()
    dist.all_gather_object(everyones, getattr(lw.counters, counter) - before)
    return everyones


def trains_as_eager(wrap, make=data_parallel.make_model):
    eager, fast = DistributedDataParallel(make()), wrap(make())
    assert_close(*(torch.tensor(data_parallel.train(one)) for one in (fast, eager)))
    assert_close(fast.state_dict(), eager.state_dict())
    return fast


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = data_parallel.make_model()

    def forward(self, x):
        return self.layers(x) if x.isfinite().all() else x


@case
def the_data_parallel_example():
    assert grown("graphs", data_parallel.main) == [1, 1]


@case
def data_parallel_around_a_compiled_model():
    trains_as_eager(lambda model: DistributedDataParallel(lw.compile(model, **STRICTLY)))


@case
def compile_around_data_parallel():
    for inplace in (False, True):
        fast = trains_as_eager(
            lambda m, inplace=inplace: lw.compile(DistributedDataParallel(m), inplace=inplace, **STRICTLY)
        )
        assert isinstance(fast, DistributedDataParallel)
        assert lw.explain(fast).graphs == 1


@case
def the_original_wrapper_stays_eager():
    wrapper = DistributedDataParallel(data_parallel.make_model())
    lw.compile(wrapper)
    with lw.counters.expect(graphs=0):
        data_parallel.train(wrapper)


@case
def a_graph_break_inside_data_parallel():
    report = lw.explain(trains_as_eager(lambda model: lw.compile(DistributedDataParallel(model)), Broken))
    assert report.graph_breaks
    assert report.graphs == 2


class Wide(nn.Module):
    """Each layer fills a bucket of 1 MB."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(512, 512), nn.Linear(512, 512)

    def forward(self, x):
        return self.second(self.first(x))


@case
def data_parallel_accumulates_between_reductions():
    models = [DistributedDataParallel(wrap(Wide())) for wrap in (lw.compile, lambda model: model)]
    for model in models:
        with model.no_sync():
            model(own(8, 512)).sum().backward()
        model(own(8, 512) * 2).sum().backward()
    assert_close(*([weight.grad for weight in one.parameters()] for one in models), rtol=1e-4, atol=1e-4)


@case
def torch_compile_cuts_the_graph_at_buckets():
    x, eager = own(8, 512), DistributedDataParallel(Wide())
    fast = torch.compile(DistributedDataParallel(Wide(), bucket_cap_mb=1), backend="lampwork", options={"strict": True})
    graphs = lw.counters.graphs
    for one in (eager, fast):
        one(x).mean().backward()
    assert lw.counters.graphs - graphs == 2
    assert_close(*([weight.grad for weight in one.parameters()] for one in (fast, eager)))


@case
def the_tensor_parallel_example_is_traced_by_one_rank():
    assert sorted(grown("traces", tensor_parallel.main)) == [0, 1]


@case
def tensor_parallel_gradients():
    layers = nn.Linear(16, 64), nn.Linear(64, 16)
    model, x = tensor_parallel.ParallelMLP(*layers, dist.group.WORLD), own(4, 16)
    grads = [
        torch.autograd.grad(one(x).mean(), [*model.parameters()]) for one in (lw.compile(model, **STRICTLY), model)
    ]
    assert_close(*grads)


@case
def ranks_that_train_run_the_compiler_once_between_them():
    def step(size):
        lw.compile(lambda x: (x * 0.8125).sin())(own(size).requires_grad_()).sum().backward()

    alone = sum(grown("cc_runs", lambda: dist.get_rank() or step(13)))
    assert sum(grown("cc_runs", lambda: step(14))) == alone > 0


@case
def ranks_that_train_trace_once_between_them():
    def step():
        lw.compile(lambda x: x * 2, fullgraph=True)(x).sum().backward()

    x = own(8).requires_grad_()
    assert sorted(grown("traces", step)) == [0, 1]
    assert_close(x.grad, torch.full_like(x, 2))


def exchange(x):
    """The first is unused. The first three have one size, so that the wrong order would give wrong numbers."""
    world, last = dist.group.WORLD, x * 3
    collectives.all_reduce(x + 1, "min", world)
    first = collectives.all_reduce(x.t() * 2, "sum", world)
    dist.all_reduce(last, dist.ReduceOp.MAX)
    gathered = getattr(collectives, f"all_gather_{SINGLE}")(x, 0, world)
    scattered = getattr(collectives, f"reduce_scatter_{SINGLE}")(x, "sum", 0, world)
    return scattered + 1, gathered + 1, last, collectives.broadcast(first + 1, 1, world) + 1


@case
def collectives_keep_their_order_against_an_eager_rank():
    x = own(4, 4)
    expected = exchange(x)
    for compiling in range(2):
        assert_close((lw.compile(exchange, **STRICTLY) if dist.get_rank() == compiling else exchange)(x), expected)


@case
def distributed_and_unfinished_tensors_are_left_to_torch():
    whole = torch.arange(8.0)
    sharded = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])
    fast = lw.compile(lambda x: (x * 2).sum(), fullgraph=True)
    assert_close(fast(sharded).full_tensor(), whole.sum() * 2)
    assert_close(fast(collectives.all_reduce(whole, "sum", dist.group.WORLD)), whole.sum() * 4)
    assert lw.explain(fast).fallback_ops[:3] == ["mul", "sum", "mul"], lw.explain(fast)


@case
def a_graph_that_has_the_rank_in_it_is_not_shared():
    from torch.distributed import get_rank as number

    x, world, mesh = own(4), dist.group.WORLD, init_device_mesh("cpu", (2,))
    functions = (
        lambda x: x + dist.get_rank(),
        lambda x: x + number(),
        lambda x: x + world.rank(),
        lambda x: collectives.all_reduce(x, "sum", mesh) + mesh.get_local_rank(),
    )
    for function in functions:
        assert_close(lw.compile(function, **STRICTLY)(x), function(x))


@case
def another_group_is_another_graph():
    def total(x, group):
        return collectives.all_reduce(x, "sum", group) + group.size()

    x, fast = own(4), lw.compile(total, **STRICTLY)
    assert_close(fast(x, dist.group.WORLD), total(x, dist.group.WORLD))
    alone, _ = dist.new_subgroups(1)
    with lw.no_recompile():
        fast(x, dist.group.WORLD)
    assert_close(fast(x, alone), x + 1)


@case
def ranks_see_different_sizes():
    def total(x):
        return collectives.all_reduce(x.sum(0), "sum", dist.group.WORLD) + 1

    def steps():
        for rows in [(2, 2, 2, 2), (3, 4, 5, 2)][dist.get_rank()]:
            assert_close(fast(own(rows, 4)), total(own(rows, 4)))

    fast = lw.compile(total, **STRICTLY)
    assert grown("graphs", steps) == [1, 2]


@case
def one_rank_recompiles_in_training():
    def steps():
        for rows in [(8, 8), (8, 5)][dist.get_rank()]:
            for one in models:
                one(own(rows, data_parallel.WIDTH)).mean().backward()

    models = [DistributedDataParallel(wrap(data_parallel.make_model())) for wrap in (lw.compile, lambda model: model)]
    assert grown("graphs", steps) == [1, 2]
    assert_close(*([weight.grad for weight in one.parameters()] for one in models))


def averaged(x):
    return x / dist.get_world_size() if dist.is_initialized() else x + 0


@case
def a_graph_of_a_lone_process_is_not_used():
    assert_close(lw.compile(averaged, **STRICTLY)(own(4)), own(4) / 2)


def main(folder):
    lw.compile(averaged, **STRICTLY)(torch.ones(4))
    # Long enough for the other rank to compile on a busy machine, and shorter than the cache's patience with a lock.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=240))
    outcomes = {}
    for name, function in CASES.items():
        try:
            function()
            outcomes[name] = None
        except Exception:
            outcomes[name] = traceback.format_exc()
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        if outcomes[name]:
            sys.exit(outcomes[name])  # the ranks may be out of step, so torchrun should end the other too
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
