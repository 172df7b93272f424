"""Threads, forks, Ctrl-C and memory."""

import gc
import inspect
import multiprocessing
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lampwork as lw

X = torch.arange(6.0).reshape(2, 3)


class Model(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.last, self.breaks = nn.Linear(3, 3), nn.Linear(3, 3), breaks

    def forward(self, x):
        x = self.first(x).tanh()
        if self.breaks:
            print(end="")
        return self.last(x)


@pytest.mark.usefixtures("each_interpreter")
@pytest.mark.parametrize("breaks", [False, True])
def test_eight_threads_from_the_first_call_on(breaks):
    model, start = Model(breaks), threading.Barrier(8)
    fast = lw.compile(model)

    def work(number):
        start.wait()
        for _ in range(20):
            assert_close(fast(X + number), model(X + number))

    with lw.counters.expect(graphs=2 if breaks else 1), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_thread_runs_its_graph_while_another_compiles():
    def backend(graph, example_inputs):
        if results is not None:
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(fast, X).result(timeout=60))
        return graph

    results, fast = None, lw.compile(lambda x: x + 1, backend=backend)
    fast(X)
    results = []
    fast(X.double())
    assert_close(results, [X + 1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_compiles():
    compiling, forking = threading.Event(), threading.Event()

    def backend(graph, example_inputs):
        compiling.set()
        forking.wait()
        return graph

    def child():
        assert_close(fast(X.double()), X.double() + 1)

    fast = lw.compile(lambda x: x + 1, backend=backend)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(fast, X)
        compiling.wait()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        threading.Timer(0.2, forking.set).start()
        process.start()
        process.join(timeout=60)
        assert_close(first.result(), X + 1)
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_data_loader_workers_use_the_parents_graph():
    fast = lw.compile(lambda x: x * 2)
    fast(X[0])

    def collate(rows):
        with lw.no_recompile():
            return fast(rows[0])

    loader = DataLoader(list(X), num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=60)
    assert_close(torch.stack(list(loader)), X * 2)


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("moment", ["call_function", "run_node", "compile_eager", "write_guards"])
@torch.no_grad()
def test_ctrl_c_during_a_compile_leaves_a_usable_process(moment, breaks):
    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_name == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    model = Model(breaks)
    fast = lw.compile(model)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(X)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    assert gc.isenabled()
    assert not torch.is_grad_enabled()
    assert not torch.compiler.is_compiling()
    assert type(torch.ones(1)) is torch.Tensor
    assert_close(fast(X), model(X))
    assert lw.explain(fast).graphs == (2 if breaks else 1)


@pytest.mark.usefixtures("each_interpreter")
def test_memory_is_flat_over_many_calls():
    fast = lw.compile(lambda x, k: {"y": [x.t()], "k": k}, dynamic=False)
    fast(X, "a"), fast(X, "b")  # so that each call below also misses an entry
    gc.collect()
    blocks, references = sys.getallocatedblocks(), sys.getrefcount(X)
    for _ in range(100_000):
        fast(X, "a")
    assert sys.getallocatedblocks() - blocks < 1000
    assert sys.getrefcount(X) == references


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_deleting_a_compiled_model_frees_its_weights_and_graphs(inplace, breaks):
    def backend(graph, example_inputs):
        references.append(weakref.ref(graph))
        return graph

    references = []
    fast = lw.compile(Model(breaks), inplace=inplace, backend=backend)
    fast(X), fast(X[:1])
    references += map(weakref.ref, fast.parameters())
    del fast
    if (3, 12) <= sys.version_info < (3, 12, 4):  # there, `inspect` keeps the last 128 classes that it has looked at
        inspect._shadowed_dict_from_mro_tuple.cache_clear()
    for _ in range(3):  # Dynamo lets go of a piece when its function has been collected
        gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_a_call_keeps_neither_its_arguments_nor_its_result():
    fast, x = lw.compile(lambda x: x + 1), X.clone()
    references = [weakref.ref(x), weakref.ref(fast(x))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]
