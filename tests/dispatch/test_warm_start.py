"""`lw.reset()` stands for a new process in most of these. The last few start real ones."""

import importlib
import json
import linecache
import shutil
import subprocess
import sys
import textwrap
import typing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.dispatch import archive
from tests.agreement import assert_same
from tests.serving.operators import halves, mix, mixed

pytestmark = pytest.mark.both_machines
X = torch.randn(4, 8)
SCALE = 2.0
MODE = typing.Literal


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def helper(x):
    return x.relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift = nn.Linear(8, 8), 1

    def finish(self, x):
        return x + self.shift

    def forward(self, x):
        return self.finish(helper(self.linear(x)) * SCALE)


def writes(x):
    x[0] += 1
    return x[1:], {"constant": x @ torch.tensor([[1.0, 2.0]] * 8).t().contiguous().t()}


def branches(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def sizes_from_data(x):
    return torch.special.i0(x[x > 0]), torch.rand(len(x) * 2), x.shape[0]


def custom_operators(x):
    with torch.autocast("cpu"):
        return halves(mixed(x + 1), gain=2.0)[1] * 2


def attends(x):
    x = x.view(1, -1, 2, 4)
    return lw.attention(x, x, x, causal=True)


def checks_an_annotation(x):
    return x + (MODE is typing.Literal)


def computes_nothing(x):
    return [x, "text"]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        *((one, {}) for one in (writes, branches, sizes_from_data, custom_operators, attends, computes_nothing)),
        (checks_an_annotation, {}),
        (lambda x: mixed(mixed(mixed(x * 2) + 1) + 1).add_(x), {"split_ops": [mix], "replay_sizes": [4]}),
        (lambda x: mixed(x.mul_(2)) + 1, {"split_ops": [mix], "compile_sizes": [4]}),
    ],
)
def test_a_graph_is_loaded_whole(function, options):
    def outcomes(runner):
        torch.manual_seed(0)
        inputs = [torch.randn(rows, 8) for rows in (4, 4, 7)]
        return [runner(x) for x in inputs], inputs

    fast = lw.compile(function, fullgraph=True, dynamic={"x": 0}, **options)
    expected, _ = outcomes(function), outcomes(fast)
    before = lw.explain(fast)
    assert not any("not stored" in cause.reason for cause in before.cache_misses), before.cache_misses
    lw.reset()
    with lw.counters.expect(traces=0, cc_runs=0, graphs=before.graphs, fallback_ops=len(before.fallback_ops)):
        assert_same(outcomes(fast), expected)
    after = lw.explain(fast)
    assert (after.cache_misses, after.kernels, after.source) == ([], before.kernels, before.source)


def test_another_instance_loads_the_graph_and_uses_its_own_weights():
    lw.compile(Net())(X)
    other = Net()
    with lw.counters.expect(traces=0, graphs=1):
        assert_close(lw.compile(other)(X), other(X))


def test_a_loaded_check_raises_eagers_error():
    fast = lw.compile(lambda ids: F.embedding(ids, X))
    fast(torch.tensor([1]))
    lw.reset()
    with lw.counters.expect(traces=0), pytest.raises(IndexError):
        fast(torch.tensor([9]))


@pytest.mark.parametrize("options", [{}, {"split_ops": [mix]}])
def test_overlapping_arguments_send_a_loaded_graph_back_to_tracing(options):
    def function(a, b, c):
        c += 1
        shifted = mixed(b)
        a += shifted
        return a + b

    fast = lw.compile(function, **options)
    fast(X.clone(), X.clone(), X.clone())
    lw.reset()
    ours, eagers = (torch.arange(80.0).view(10, 8) for _ in range(2))
    with lw.counters.expect(traces=1):
        assert_close(
            (fast(ours[:4], ours[1:5], ours[6:]), ours), (function(eagers[:4], eagers[1:5], eagers[6:]), eagers)
        )


HERE = sys.modules[__name__]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch, _: patch.setattr(HERE, "helper", lambda x: x.tanh()), "helper was replaced"),
        (lambda patch, _: patch.setattr(Net, "finish", lambda self, x: x - 1), "finish was replaced"),
        (lambda patch, _: patch.setattr(nn.Linear, "forward", lambda self, x: x), "forward was replaced"),
        (lambda patch, _: patch.setattr(F, "linear", lambda x, *_: x), "linear was replaced"),
        (lambda patch, _: patch.setattr(HERE, "SCALE", 3.0), "SCALE changed from 2.0 to 3.0"),
        (lambda _, model: setattr(model, "shift", 5), "self.shift changed from 1 to 5"),
        (lambda _, model: model.linear.register_forward_hook(lambda *call: -call[2]), "_forward_hooks"),
        (lambda _, model: setattr(model, "linear", nn.Linear(8, 3)), "the shape of self.linear"),
        (lambda patch, _: patch.setenv("LAMPWORK_STRICT", "1"), "the option strict changed from False to True"),
        (lambda patch, _: patch.setattr(torch, "__version__", "2.99.0"), "to 2.99.0"),
        (lambda patch, _: patch.setattr(archive, "FORMAT", 0), "the format changed"),
        (lambda patch, _: patch.setattr(archive.platform, "machine", lambda: "vax"), "the CPU target changed"),
    ],
)
def test_a_change_misses_and_explain_says_why(change, reason, monkeypatch):
    first = lw.compile(Net())
    first(X)
    assert [cause.reason for cause in lw.explain(first).cache_misses] == ["nothing was stored for it"]
    model = Net()
    change(monkeypatch, model)
    fast = lw.compile(model)
    with lw.counters.expect(traces=1):
        assert_close(fast(X), model(X))
    assert reason in lw.explain(fast).cache_misses[0].reason
    assert reason in str(lw.explain(fast))


def test_a_changed_fake_kernel_misses():
    @torch.library.custom_op("warm_tests::grow", mutates_args=())
    def grow(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(repeats, 1)

    fast = lw.compile(lambda x: torch.ops.warm_tests.grow(x) + 1)
    for repeats, fake in ((1, lambda x: x.new_empty(4, 8)), (2, lambda x: x.new_empty(8, 8))):
        grow.register_fake(fake)
        lw.reset()
        assert_close(fast(X), X.repeat(repeats, 1) + 1)
    assert "the fake kernel of warm_tests::grow changed" in str(lw.explain(fast))


@pytest.mark.parametrize("content", [b"", b"[1]\n", b'{"conditions": {"the format": 2}, "new": []}\nanything'])
def test_an_item_of_another_format_is_passed_over(content, monkeypatch):
    open_bucket = archive.open_bucket

    def spoiled(*arguments):
        (bucket := open_bucket(*arguments)).put(content)
        return bucket

    monkeypatch.setattr(archive, "open_bucket", spoiled)
    fast = lw.compile(helper)
    assert_close(fast(X), X.relu())
    assert "format" in lw.explain(fast).cache_misses[0].reason


def test_what_cannot_be_stored_is_traced_again_and_reported():
    fast = lw.compile(lambda x: x * torch.cond(X.sum() > 0, torch.sin, torch.cos, (X,)))
    x = X.clone().requires_grad_()
    with torch.enable_grad(), lw.counters.expect(traces=2):
        fast(x), lw.reset(), fast(x)
    assert "was not stored, because it calls cond" in str(lw.explain(fast))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        shallow = self.norm(self.first(x))
        deep = F.dropout(self.second(shallow), 0.5)
        return deep.sum(), (shallow * 0).sqrt(), deep * shallow  # the second has no finite gradient


@pytest.mark.parametrize("used", [(0,), (2,), (0, 2), (1,)])
def test_a_loaded_graph_has_the_gradients_of_results_that_were_not_used_before(used):
    def gradients(runner, rows, used):
        torch.manual_seed(0)
        results = runner(torch.randn(rows, 8))
        return torch.autograd.grad(sum(results[n].sum() for n in used), list(model.parameters()), allow_unused=True)

    fast = lw.compile(model := TwoHeads(), dynamic={"x": 0})
    with torch.enable_grad():
        gradients(fast, 4, (0,))
        lw.reset()
        with lw.counters.expect(traces=0, cc_runs=0):
            assert_close(gradients(fast, 5, used), gradients(model, 5, used), equal_nan=True)


def interrupts(x):
    torch._dynamo.graph_break()
    return x.to(torch.float64).cos()


def breaks_in_a_callee(x):
    return interrupts(x + 1) * 2, [len(x)]


def breaks_on_data(x):
    y = x.sin()
    return y * 2 if y.sum() > 0 else y - 1


def breaks_in_a_loop(x):
    for step in range(3):
        x = interrupts(x) + step
    return x


def breaks_with_a_closure(x):
    scale = x.mean()

    def inner(y):
        return interrupts(y) * scale

    with torch.autocast("cpu"):
        return inner(x @ x.t())


@pytest.fixture
def dynamo_traces(monkeypatch):
    from torch._dynamo import convert_frame

    calls, trace = [], convert_frame.trace_frame
    monkeypatch.setattr(convert_frame, "trace_frame", lambda *args, **kw: calls.append(args[0]) or trace(*args, **kw))
    return calls


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("function", [breaks_in_a_callee, breaks_on_data, breaks_in_a_loop, breaks_with_a_closure])
def test_the_frames_around_a_break_are_loaded(function, learns, dynamo_traces):
    def outcomes(runner):
        inputs = [(X.abs() / 4 * sign).requires_grad_(learns) for sign in (1, -1)]
        with torch.set_grad_enabled(learns):
            results = [runner(x) for x in inputs]
            return results, [torch.autograd.grad(y[0].sum(), x) for x, y in zip(inputs, results, strict=True) if learns]

    fast = lw.compile(function)
    assert_close(outcomes(fast), outcomes(function))
    before = lw.explain(fast)
    assert not any("not stored" in cause.reason for cause in before.cache_misses), before.cache_misses
    lw.reset(), dynamo_traces.clear()
    with lw.counters.expect(traces=0, cc_runs=0, graphs=before.graphs):
        assert_close(outcomes(fast), outcomes(function))
    assert dynamo_traces == []
    assert lw.explain(fast).graph_breaks == before.graph_breaks


def breaks_twice(x):
    y = x.sin()
    if y.sum() > 0:
        y = y * SCALE
        if y.max() > 100:
            return interrupts(y) + 1
    return y - 1


def test_a_loaded_frame_keeps_its_guards_and_can_break_anew(monkeypatch):
    fast, x = lw.compile(breaks_twice), X.abs() / 4
    fast(x), lw.reset(), fast(x)
    monkeypatch.setitem(globals(), "SCALE", 1000.0)
    for other in (x, -x, x[:3]):
        assert_close(fast(other), breaks_twice(other), atol=1e-3, rtol=0)  # it takes the cosine of 1000 x


def test_a_loaded_frame_whose_graph_fails_runs_it_in_torch():
    def function(x, y):
        torch._dynamo.graph_break()
        return x.add_(y) * 2

    fast, shared = lw.compile(function), torch.arange(5.0)
    fast(torch.ones(4), torch.ones(4)), lw.reset()
    with lw.counters.expect(traces=0), pytest.raises(RuntimeError, match="single memory location"):
        fast(shared[1:], shared[:4])


def test_without_a_cache_nothing_is_loaded():
    fast = lw.compile(helper, cache=False)
    with lw.counters.expect(traces=2):
        fast(X), lw.reset(), fast(X)


def test_no_recompile_refuses_a_stored_graph_too():
    fast = lw.compile(helper)
    fast(X), lw.reset()
    with lw.no_recompile(), pytest.raises(lw.RecompileError):
        fast(X)


MODEL = """
    import torch
    from torch import nn

    def activate(x):
        return x.relu()

    class Base(nn.Module):
        def forward(self, x):
            return x * 2

    class Net(Base):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

        def forward(self, x):
            return activate(super().forward(self.linear(x)))
"""
MAIN = """
    import json, sys, torch, lampwork as lw, warm_model
    model, x = warm_model.Net(), torch.randn(4, 8)
    with torch.no_grad():
        torch.testing.assert_close(lw.compile(model)(x), model(x))
    print(json.dumps([lw.counters.traces, lw.counters.cc_runs, "torch._dynamo" in sys.modules]))
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name, text in (("warm_model.py", MODEL), ("main.py", MAIN)):
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def start(folder):
    return subprocess.Popen([sys.executable, "-B", "main.py"], cwd=folder, stdout=subprocess.PIPE)


def report(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.parametrize("processes", [3, pytest.param(16, marks=pytest.mark.slow)])
def test_processes_trace_once_and_later_ones_need_neither_dynamo_nor_a_compiler(project, monkeypatch, processes):
    monkeypatch.setenv("LAMPWORK_CACHE_TAG", str(project))
    reports = sorted(map(report, [start(project) for _ in range(processes)]))
    assert reports[:-1] == [[0, 0, False]] * (processes - 1)
    assert reports[-1][0] == 1
    monkeypatch.setenv("LAMPWORK_CC", "no-such-compiler")
    assert report(start(shutil.move(project, project.with_name("moved")))) == [0, 0, False]


@pytest.mark.parametrize(
    ("old", "new", "traces"),
    [
        ("x.relu()", "x.tanh()", 1),
        ("x * 2", "x * 3", 1),
        ("class Base(", "# A comment moves every line.\n\nclass Base(", 0),
    ],
    ids=["a helper", "a base class", "a comment"],
)
def test_an_edited_file(project, monkeypatch, old, new, traces):
    def run():
        sys.modules.pop("warm_model", None)
        model = importlib.import_module("warm_model").Net()
        assert_close(lw.compile(model)(X), model(X))

    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    run()
    (project / "warm_model.py").write_text(textwrap.dedent(MODEL).replace(old, new))
    with lw.counters.expect(traces=traces):
        run()


def test_a_break_that_was_mended_is_forgotten(project, monkeypatch):
    def breaks(text):
        (project / "warm_model.py").write_text(text)
        sys.modules.pop("warm_model", None), linecache.clearcache()
        fast = lw.compile(model := importlib.import_module("warm_model").Net())
        assert_close(fast(X), model(X))
        return len(lw.explain(fast).graph_breaks), lw.explain(fast).graphs

    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    broken = textwrap.dedent(MODEL).replace("x.relu()", "x.relu() if x.sum() < 1e9 else x")
    assert breaks(broken) == breaks(broken) != (0, 1)
    assert breaks(textwrap.dedent(MODEL)) == (0, 1)
