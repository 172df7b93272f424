"""Graph breaks, and errors: the program's, the backend's and ours."""

import inspect

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import lampwork as lw

X = torch.arange(6.0).reshape(2, 3)


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def branching(x):
    x = x * 2
    if x.sum() > 0:
        return x + 1
    return x - 1


def printing(x):
    x = x * 2
    print("half way")
    return x + 1


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.last(branching(self.first(x).abs()))


def test_a_branch_on_data_breaks_the_graph():
    fast = lw.compile(branching)
    with lw.counters.expect(graphs=3, traces=3):
        for x in (X, -X, X, -X):
            assert_close(fast(x), branching(x))
    (cause,) = lw.explain(fast).graph_breaks
    assert cause.line == line_of(branching, 2)
    assert "Data-dependent" in cause.reason
    assert lw.explain(fast).recompiles == []


def test_what_breaks_the_graph_runs_once_for_each_call(capsys):
    fast = lw.compile(printing)
    with lw.counters.expect(graphs=2):
        assert_close(fast(X), X * 2 + 1)
        fast(X)
    assert capsys.readouterr().out == "half way\n" * 2


@pytest.mark.parametrize(
    "function", [lambda x: x + 1 if (x * 2).sum().item() > 3 else x, lambda x: [x + i for i in range(int(x.max()))]]
)
def test_python_that_needs_a_number_from_data(function):
    fast = lw.compile(function)
    for x in (X, X * 0, X / 2):
        assert_close(fast(x), function(x))
    assert lw.explain(fast).graph_breaks


@pytest.mark.parametrize("inplace", [False, True])
def test_changes_take_effect_across_a_break(inplace, monkeypatch):
    model = Breaking()
    fast = lw.compile(model, inplace=inplace)
    changes = [
        lambda: None,
        lambda: model.last.register_forward_hook(lambda module, args, output: output + 1),
        lambda: monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight),
        lambda: setattr(model.last.weight, "data", torch.ones(3, 5)),
    ]
    for change in changes:
        change()
        assert_close(fast(X), model.forward(X))
        with lw.no_recompile():
            fast(X)


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 2), ({"x": 0}, 2), (None, 4), (False, 6)])
def test_dynamic_sizes_across_a_break(dynamic, graphs):
    fast = lw.compile(printing, dynamic=dynamic)
    with lw.counters.expect(graphs=graphs):
        for n in (2, 3, 4):
            assert_close(fast(torch.ones(n)), torch.full((n,), 3.0))


def test_reset_forgets_pieces_too():
    fast = lw.compile(printing)
    for _ in range(2):
        with lw.counters.expect(graphs=2):
            fast(X)
        lw.reset()


@pytest.mark.parametrize(("function", "cause"), [(branching, "Data-dependent"), (printing, "print")])
def test_fullgraph_names_the_line_and_the_cause(function, cause, capsys):
    with pytest.raises(lw.UnsupportedError, match=cause) as raised:
        lw.compile(lambda x: function(x) + 1, fullgraph=True)(X)
    assert line_of(function, 2) in str(raised.value)
    assert capsys.readouterr().out == ""


def raising(x):
    raise KeyError("mine")


exec("def asserting(x): assert x.ndim == 1", scope := {})  # from text, so that pytest does not rewrite the assertion
asserting = scope["asserting"]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x @ x, RuntimeError),
        (lambda x: x + torch.ones(2), RuntimeError),
        (lambda x: x.sum(2), IndexError),
        (lambda x: x[5], IndexError),
        (lambda x: x.shape[5], IndexError),
        (lambda x: x.no_such_method(), AttributeError),
        (lambda x: x * (1 // (x.ndim - 2)), ZeroDivisionError),
        (lambda x: torch.sum(x, nonsense=1), TypeError),
        (lambda x: x + undefined, NameError),  # noqa: F821
        (lambda x, y: x + y, TypeError),
        (raising, KeyError),
        (asserting, AssertionError),
    ],
)
def test_a_program_raises_what_it_does_in_eager(function, error, fullgraph):
    with pytest.raises(error) as raised:
        lw.compile(function, fullgraph=fullgraph)(X)
    assert type(raised.value) is error
    assert raised.value.__context__ is None


def test_a_call_that_raises_does_not_spoil_the_next():
    fast = lw.compile(lambda x: x @ x)
    with pytest.raises(RuntimeError):
        fast(X)
    assert_close(fast(X[:, :2]), X[:, :2] @ X[:, :2])
    assert (lw.explain(fast).graphs, lw.explain(fast).graph_breaks) == (1, [])


def test_an_error_after_a_break_is_eagers_too():
    fast = lw.compile(lambda x: printing(x) @ x)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        fast(X)
    assert type(raised.value) is RuntimeError


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("function", [torch.sin, printing])
@pytest.mark.parametrize("error", [lw.ToolchainError, lw.UnsupportedError, IndexError, RuntimeError])
def test_a_backends_error_arrives_as_it_is(error, function, dynamic):
    def backend(graph, example_inputs):
        raise error("from the backend")

    with lw.counters.expect(graphs=0), pytest.raises(error, match="^from the backend$") as raised:
        lw.compile(function, backend=backend, dynamic=dynamic)(X)
    assert type(raised.value) is error


def test_a_dispatch_mode_sees_every_operator():
    fast = lw.compile(lambda x: x @ x.t())
    fast(X)
    with FlopCounterMode(display=False) as counter:
        fast(X)
    assert counter.get_total_flops() == 24
    assert "TorchDispatchMode" in str(lw.explain(fast))


def test_function_transforms_run_eagerly():
    fast = lw.compile(lambda x: (x * x).sum())
    fast(X[0])
    assert_close(torch.vmap(torch.func.grad(fast))(X), 2 * X)


def test_forward_mode_differentiation_runs_eagerly():
    fast = lw.compile(lambda x: x * 3, backend=lambda graph, _: lambda x: graph(x.detach()))
    fast(X)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(fast(forward_ad.make_dual(X.clone(), X))).tangent, X * 3)


def test_other_users_of_torch_compile_are_untouched():
    def skipped_by_us(x):
        for _ in range(int(x.max())):
            x = x + 1
        return x

    def counting(graph, example_inputs):
        graphs.append(graph)
        return graph

    graphs, settings = [], torch._dynamo.config.get_config_copy()
    theirs = torch.compile(printing, backend=counting)
    theirs(torch.ones(2))
    ours = lw.compile(printing, recompile_limit=2)
    with pytest.warns(lw.PerformanceWarning):
        for dtype, n in ((torch.float32, 3), (torch.float64, 4), (torch.int64, 5)):
            ours(torch.ones(n, dtype=dtype))
    lw.compile(skipped_by_us)(X)
    lw.reset()

    theirs(torch.ones(2))
    assert len(graphs) == 2
    theirs(torch.ones(2).double())
    assert len(graphs) == 4
    assert not any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in graphs[-1].graph.nodes)
    torch.compile(skipped_by_us, backend=counting)(X)
    assert len(graphs) > 4
    assert torch._dynamo.config.get_config_copy() == settings


def test_the_way_to_a_break_is_traced_once_for_the_call_and_then_only_by_its_own_frame(monkeypatch):
    def marks(x):
        return x.erf()

    def innermost(x):
        x = marks(x)
        print(end="")
        return x + 1

    def inner(x):
        return innermost(x * 2) + 2

    def outer(x):
        return inner(x * 3) + 3

    from torch._dynamo import utils

    marked, run_node = [], utils.run_node
    monkeypatch.setattr(utils, "run_node", lambda *args: marked.append(args[1].target) or run_node(*args))
    fast, x = lw.compile(outer, backend="eager"), torch.ones(2)
    torch.testing.assert_close(fast(x), outer(x))
    assert marked.count("erf") == 3  # the whole call, and Dynamo's two passes over the frame that breaks
    assert len(lw.explain(fast).graph_breaks) == 1
