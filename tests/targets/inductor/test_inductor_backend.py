"""The Inductor backend and the cache of its artifacts. `lw.reset()` stands for a new process in all but one of these.

On the CPU a product alone needs no C++ compiler, so those that run by default multiply.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lampwork as lw
from lampwork.targets.inductor import backend
from tests.dispatch import test_warm_start as on_native
from tests.engines import Engine
from tests.serving.operators import halves, mix, mixed

ENGINES = [Engine("inductor", "cpu")]
if torch.cuda.is_available():
    ENGINES.append(pytest.param(Engine("inductor", "cuda"), marks=pytest.mark.cuda))
pytestmark = [
    pytest.mark.both_machines,
    pytest.mark.parametrize("engine", ENGINES, ids=str, indirect=True),
    pytest.mark.usefixtures("_own_tag"),
]
slow = pytest.mark.slow


@pytest.fixture
def _own_tag(request):
    with lw.options(cache_tag=request.node.nodeid), torch.no_grad():
        yield


@pytest.fixture
def x(device):
    return torch.randn(8, 8, device=device)


@pytest.fixture
def written(monkeypatch):
    """The keys that this test has added to Inductor's cache."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    keys, write = [], AOTAutogradCache._write_to_local_cache
    monkeypatch.setattr(AOTAutogradCache, "_write_to_local_cache", lambda *call: (keys.append(call[0]), write(*call)))
    return keys


def square(x):
    return x @ x


def start(x, function=square, **options):
    """Why a new process would trace: nothing, if it would not."""
    lw.reset()
    fast, traces = lw.compile(function, **options), lw.counters.traces
    assert_close(fast(x), function(x))
    reasons = [cause.reason for cause in lw.explain(fast).cache_misses]
    assert not reasons or lw.counters.traces > traces
    return reasons if lw.counters.traces > traces else None


def test_a_graph_is_loaded_under_its_own_tag(x, written, request):
    assert [start(x), start(x)] == [["nothing was stored for it"], None]
    assert start(x, cache_tag=f"another {request.node.nodeid}") == ["nothing was stored for it"]
    assert len(set(written)) == 2


def test_without_the_cache_inductor_keeps_no_graph(x, written):
    assert [start(x, cache=False), start(x, cache=False), written] == [[], [], []]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_what_inductor_has_lost_is_an_explained_miss(x, written, harm):
    start(x)
    folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    harm(*Path(folder, "aotautograd", *written).iterdir())
    assert [start(x), start(x)] == [[f"Inductor's cache in {folder} does not hold its kernels"], None]


def test_other_hardware_is_an_explained_miss(x, monkeypatch):
    start(x)
    then = backend._hardware(str(x.device))
    monkeypatch.setattr(backend, "_hardware", lambda _: "an abacus")
    assert start(x) == [f"the device {x.device} changed from {then} to an abacus"]


def test_a_graph_that_needs_gradients_is_not_stored(x):
    with torch.enable_grad():
        assert start(x.requires_grad_())[-1] == "a graph was not stored, because it needs gradients"


def test_a_graph_that_inductor_does_not_cache_is_not_stored(x):
    with torch._functorch.config.patch(enable_autograd_cache=False):
        last_miss = start(x, lambda x: x @ x)[-1]
    assert last_miss == "a graph was not stored, because Inductor did not keep it in its own cache"


def test_pieces_are_loaded_and_take_what_an_operator_lays_out_otherwise(x):
    def function(x):
        first, second = halves(x @ x)
        return first @ second

    options = {"split_ops": [halves], "dynamic": True, "replay_sizes": [8], "compile_sizes": [8]}
    start(x, function, **options)
    with lw.counters.expect(traces=0, pieces=3, piece_compilations=4, captures=2):
        start(x, function, **options)


@slow
def test_builds_for_different_guards_are_told_apart(device):
    """Inductor guards on whether a sum is long, and files both builds under one key."""
    fast = lw.compile(lambda x: x.sum(), dynamic=True)
    inputs = [torch.ones(size, device=device) for size in (8, 100_000)]
    assert [int(fast(x)) for x in inputs] == [8, 100_000]
    lw.reset()
    with lw.counters.expect(traces=0):
        assert [int(fast(x)) for x in inputs] == [8, 100_000]


def draws(x):
    return torch.rand_like(x) + x


def custom_operators(x):
    return halves(mixed(x + 1), gain=2.0)[1] * 2


def writes(x):
    x[0] += 1
    return x[1:], x * 2


@slow
@pytest.mark.parametrize(
    ("function", "options"),
    [
        *((one, {}) for one in (writes, draws, custom_operators, on_native.attends)),
        (lambda x: mixed(mixed(mixed(x * 2) + 1) + 1).add_(x), {"split_ops": [mix], "replay_sizes": [4]}),
        (lambda x: on_native.attends(x * 2) + 1, {"split_ops": ["lampwork::attention"], "replay_sizes": [4]}),
    ],
)
def test_a_graph_agrees_with_eager_traced_and_loaded(function, options, device):
    def outcomes(runner):
        torch.manual_seed(0)
        inputs = [torch.randn(rows, 8, device=device) for rows in (4, 4, 7)]
        return [runner(x) for x in inputs], inputs

    fast, expected = lw.compile(function, fullgraph=True, dynamic={"x": 0}, **options), outcomes(function)
    assert_close(outcomes(fast), expected)
    lw.reset()
    with lw.counters.expect(traces=0, graphs=1):
        assert_close(outcomes(fast), expected)


@slow
def test_arguments_that_overlap_one_that_is_written(device):
    def function(a, b):
        a += 1
        return a + b

    fast = lw.compile(function)
    for start_of_b in (4, 1, 4):
        ours, eagers = (torch.arange(8.0, device=device) for _ in range(2))
        calls = [(x[:4], x[1:5] if start_of_b == 1 else x[4:].clone()) for x in (ours, eagers)]
        assert_close((fast(*calls[0]), ours), (function(*calls[1]), eagers))
    with pytest.raises(lw.UnsupportedError, match="shares memory"):
        lw.compile(function, strict=True)(ours[:4], ours[1:5])


MAIN = """
import sys, torch, lampwork as lw
def step(x):
    return lw.attention(x, x, x, causal=True).sin()
x = torch.randn(1, 4, 2, 8, device=sys.argv[1])
torch.testing.assert_close(lw.compile(step, backend="inductor")(x), step(x))
print(lw.counters.traces)
"""


@slow
def test_a_second_process_traces_nothing(device, tmp_path):
    (script := tmp_path / "main.py").write_text(MAIN)
    assert [int(subprocess.check_output([sys.executable, script, device])) for _ in range(2)] == [1, 0]
