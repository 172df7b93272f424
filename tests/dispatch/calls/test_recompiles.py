"""The limit on graphs, `no_recompile`, and what `explain` says."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.dispatch import recompiles
from lampwork.runtime.executable import Executable


def whole(x):
    return x + 1


def broken(x):
    print(end="")
    return x + 1


@pytest.mark.parametrize("function", [whole, broken])
def test_past_the_limit_it_warns_once_and_runs_eagerly(function):
    runs = []

    def backend(graph, example_inputs):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    fast = lw.compile(function, dynamic=False, recompile_limit=2, backend=backend)
    with lw.counters.expect(graphs=2), pytest.warns(lw.PerformanceWarning, match="recompile_limit of 2") as caught:
        for n in (2, 3, 4, 5, 2):
            assert_close(fast(torch.ones(n)), torch.full((n,), 2.0))
    assert len(caught) == 1
    assert len(runs) == 3


@pytest.mark.parametrize("function", [whole, broken])
def test_past_the_limit_it_can_be_an_error(function):
    fast = lw.compile(function, recompile_limit=1, on_limit="error")
    fast(torch.ones(2))
    for _ in range(2):
        with pytest.raises(lw.RecompileError, match=r"recompile_limit of 1.*\bx\b"):
            fast(torch.ones(3))
    assert_close(fast(torch.ones(2)), torch.full((2,), 2.0))


def test_the_limit_is_for_each_compiled_function():
    for width in range(1, 4):
        with lw.counters.expect(graphs=1):
            lw.compile(nn.Linear(width, 2), recompile_limit=1, on_limit="error")(torch.ones(width))


@pytest.mark.parametrize("function", [whole, broken])
def test_no_recompile(function):
    fast = lw.compile(function)
    with lw.no_recompile(), pytest.raises(lw.RecompileError, match="not been compiled yet"):
        fast(torch.ones(2))
    fast(torch.ones(2))
    with lw.no_recompile():
        fast(torch.zeros(2))
        with pytest.raises(lw.RecompileError, match="dtype"):
            fast(torch.ones(2).double())
    with lw.counters.expect(graphs=1):
        fast(torch.ones(2).double())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.mode = nn.Linear(2, 2), "a"

    def forward(self, x, *, shift=None):
        x = self.linear(x)
        return x if self.mode == "a" else -x


FIRST_LINE = Model.forward.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("change", "reason", "line"),
    [
        (lambda m: m(torch.ones(3, 2)), "the shape of x changed from (2,) to (3, 2)", 1),
        (lambda m: m.double()(torch.ones(2).double()), "the dtype of x changed from torch.float32 to torch.float64", 1),
        (lambda m: setattr(m, "mode", "b"), "self.mode changed from 'a' to 'b'", 2),
        (lambda m: setattr(m, "linear", nn.Tanh()), "the type of self.linear changed from Linear to Tanh", 1),
        (lambda m: m.linear.requires_grad_(False), "requires_grad of self.linear.weight changed from True to False", 1),
        (lambda m: m.linear.register_forward_hook(lambda *_: None), "self.linear._forward_hooks changed from 0", 1),
        (lambda m: torch.no_grad()(m)(torch.ones(2)), "grad mode changed from True to False", None),
    ],
)
def test_a_recompile_has_its_reason_and_line(change, reason, line):
    fast = lw.compile(Model())
    fast(torch.ones(2))
    change(fast)
    if not lw.explain(fast).recompiles:
        fast(torch.ones(2))
    (cause,) = lw.explain(fast).recompiles
    assert reason in cause.reason
    assert cause.line == (f"{__file__}:{FIRST_LINE + line}" if line else "")
    assert str(cause) in str(lw.explain(fast))


def test_a_failed_condition_on_sizes_is_spelt_out():
    fast = lw.compile(lambda x: x + (1 if x.shape[0] % 2 else 2), dynamic=True)
    fast(torch.ones(4)), fast(torch.ones(5))
    assert "x.size(0) % 2" in lw.explain(fast).recompiles[0].reason


def test_the_report_adds_up_what_the_backend_built(monkeypatch):
    def backend(graph, example_inputs, options):
        return Executable(graph.forward, kernels=2, fallback_ops=("aten.fft",), source="/* C */", arena_bytes=2**20)

    monkeypatch.setattr(recompiles, "compile_graph", backend)
    fast = lw.compile(whole)
    fast(torch.ones(2)), fast(torch.ones(3))
    report = lw.explain(fast)
    assert (report.graphs, report.kernels, report.fallback_ops) == (2, 4, ["aten.fft"] * 2)
    assert report.source == "/* C */\n/* C */"
    assert str(report).splitlines()[:4] == [
        "whole: 2 graphs, 4 kernels, 1.00 MiB for intermediate values",
        "Operators left to torch:",
        "  aten.fft (2 uses)",
        "Graph breaks: none",
    ]


def test_explain_wants_something_compiled():
    model = Model()
    lw.compile(model)
    with pytest.raises(TypeError, match="this Model is not compiled"):
        lw.explain(model)


def test_an_eval_mode_module_with_gradients_on_warns_once():
    fast = lw.compile(Model())
    with warnings.catch_warnings():
        warnings.simplefilter("error", lw.PerformanceWarning)
        fast(torch.ones(2))
        with torch.no_grad():
            fast.eval()(torch.ones(2))
    with pytest.warns(lw.PerformanceWarning, match=r"no_grad\(\) is faster") as caught:
        fast(torch.ones(3, 2)), fast(torch.ones(4, 2))
    assert [warning.filename for warning in caught] == [__file__]


def test_classes_with_one_name_are_told_apart():
    fast = lw.compile(lambda layer, x: layer(x))
    for kind in (nn.Linear, type("Linear", (nn.Linear,), {"__module__": "adapters"})):
        fast(kind(2, 2), torch.ones(2))
    (cause,) = lw.explain(fast).recompiles
    assert cause.reason == "the type of layer changed from torch.nn.modules.linear.Linear to adapters.Linear"


def test_a_new_keyword_is_named():
    fast = lw.compile(lambda x, scale=1, shift=0: x * scale + shift)
    fast(torch.ones(2), scale=2), fast(torch.ones(2), shift=2)
    (cause,) = lw.explain(fast).recompiles
    assert cause.reason == "the keyword arguments gained ['shift'] and lost ['scale']"
