"""Nothing assumes a count of threads, and a call takes no more than can run."""

import contextlib
import copy
import ctypes
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.runtime import library
from lampwork.support.config import Options
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from lampwork.targets.cpu.toolchain import build_library

COUNTS = (1, 3, 8, 64)
TASKS = Path("/proc/self/task")
Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Parallel = ctypes.CFUNCTYPE(None, Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@contextlib.contextmanager
def threads(count, most=None):
    """All of them run, however few the cores, unless `most` is given."""
    before = torch.get_num_threads(), library.thread_limit.threads
    torch.set_num_threads(count)
    library.thread_limit.threads = most or count
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        library.thread_limit.threads = before[1]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 96), nn.LayerNorm(96)
        self.heads, self.up, self.down = nn.Linear(96, 288), nn.Linear(96, 203), nn.Linear(203, 50)

    def forward(self, ids):
        x = self.table(ids)
        heads = self.heads(self.norm(x)).unflatten(2, [3, 3, 32]).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.down(F.gelu(self.up(x))).log_softmax(-1)


def transformer():
    return Transformer(), torch.randint(50, [2, 389])


def convolutional():
    """With each form of convolution."""
    model = nn.Sequential(
        nn.Conv2d(3, 48, 5, stride=2),
        nn.BatchNorm2d(48),
        nn.ReLU(),
        nn.Conv2d(48, 48, 3, padding=1),
        nn.GroupNorm(4, 48),
        nn.Conv2d(48, 48, 3, groups=48),
        nn.MaxPool2d(2),
        nn.Conv2d(48, 70, 1),
    )
    return model.eval(), torch.randn(3, 3, 77, 90)


def assert_close(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=1e-5 * float(exact.abs().max()))


def exactly(model, x):
    return copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)


@pytest.mark.parametrize("build", [transformer, convolutional])
@torch.no_grad()
def test_inference(build):
    model, x = build()
    fast = lw.compile(model, fullgraph=True, strict=True)
    for count in COUNTS:
        x = x.roll(1, -1)  # or what the last call left in the arena would be right
        with threads(count):
            result = fast(x)
        assert_close(result, exactly(model, x))


def test_a_training_step():
    model, ids = transformer()
    exact = copy.deepcopy(model).double()

    def loss(model, ids):
        return F.nll_loss(model(ids[:, :-1]).mT, ids[:, 1:])

    def step(loss, model):
        value = loss(model, ids)
        return value.detach(), *torch.autograd.grad(value, list(model.parameters()))

    fast = lw.compile(loss, fullgraph=True)
    for count in COUNTS:
        ids = ids.roll(1, -1)
        with threads(count):
            results = step(fast, model)
        for result, wanted in zip(results, step(loss, exact), strict=True):
            assert_close(result, wanted)


@torch.no_grad()
def test_a_package(tmp_path):
    model, ids = transformer()
    path = lw.export(model, (ids,), path=tmp_path / "model.lwp", targets=[runnable_instruction_sets()[0].name])
    for count in COUNTS:
        ids = ids.roll(1, -1)
        with threads(1, most=count):
            on_torchs_threads = lw.load(path, threads=count)(ids)
        with threads(1, most=count):
            on_its_own = lw.load(path, threads=count + 1)(ids)
        assert_close(on_torchs_threads, exactly(model, ids))
        assert torch.equal(on_its_own, on_torchs_threads)


@pytest.mark.skipif(not TASKS.is_dir(), reason="it lists threads as Linux does")
@torch.no_grad()
def test_a_call_keeps_to_the_limit_and_leaves_torchs_threads_alone(monkeypatch):
    model, ids = transformer()
    fast = lw.compile(model, fullgraph=True, strict=True)
    with threads(8, most=3):
        expected = exactly(model, ids)
        torchs = set(TASKS.iterdir())
        assert_close(fast(ids), expected)
        assert set(TASKS.iterdir()) >= torchs

        asked = []

        @Parallel
        def alone(work, argument, count, _):
            asked.append(count)
            work(argument)

        monkeypatch.setattr(library.thread_limit, "parallel", ctypes.cast(alone, ctypes.c_void_p).value)
        ids = ids.roll(1, -1)
        assert_close(fast(ids), exactly(model, ids))
        assert set(asked) == {3}


def test_borrowed_threads_that_stall_are_given_up_for_a_while():
    pool = ctypes.CDLL(build_library([], (), Options(), support=c_files.find("pool.c")))
    host, asked, workers = (ctypes.c_void_p * 4)(), [], []

    @Parallel
    def stalling(work, argument, count, _):
        asked.append(count)
        work(argument)
        time.sleep(0.02)

    pool.lw_default_host(host)
    pool.lw_borrow_threads(host, stalling)
    work = Work(lambda _: workers.append(threading.get_ident()))
    for _ in range(20):
        Parallel(host[2])(work, None, 2, 0)
    assert workers.count(threading.get_ident()) == 20
    assert 0 < len(asked) < 20
