"""What `compile` takes, and what it gives back."""

import copy
import functools
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.arange(6.0).reshape(2, 3)


class Net(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.linear = nn.Linear(3, width)
        self.register_buffer("offset", torch.ones(width))
        self.scale = 2.0

    def forward(self, x, shift=0):
        return self.linear(x) * self.scale + self.offset + shift

    def twice(self, x):
        return self(x) * 2


@lw.compile(backend="eager")
class Decorated(Net):
    pass


@lw.compile(backend="eager")
class OldStyle(Net):
    def __init__(self):
        super(OldStyle, self).__init__(4)  # noqa: UP008


@lw.compile(backend="eager")
def halve(x):
    """Halves."""
    return x / 2


class Scaler:
    def __call__(self, x):
        return x * 3


def test_importing_the_package_does_not_import_torch():
    code = "import sys, lampwork; lampwork.options; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: x.sin() + 1,
        lambda: Net().twice,
        lambda: functools.partial(torch.add, other=2),
        lambda: torch.sin,
        lambda: Scaler(),
        lambda: Net(),
        lambda: nn.Linear(3, 2),
        lambda: nn.LSTM(3, 2),
        lambda: lambda x: torch.cond(x.sum() > 16, torch.sin, torch.cos, (x,)),
        lambda: nn.Sequential(nn.Linear(3, 2), nn.ReLU()),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 2), nn.ReLU())),
    ],
)
def test_each_kind_of_target_is_one_graph_with_an_entry(make):
    target = make()
    fast = lw.compile(target, fullgraph=True)
    with lw.counters.expect(graphs=1, traces=1):
        assert_close(fast(X), target(X))
        assert_close(fast(X + 1), target(X + 1))
    assert lw.explain(fast).notes == []


def test_a_function_of_a_module_that_was_never_imported():
    scope = {"__name__": "not_a_module", "gain": 3}
    exec("def f(x): return x * gain", scope)
    fast = lw.compile(scope["f"], fullgraph=True)
    assert_close(fast(X), X * 3)
    scope["gain"] = 4
    assert_close(fast(X), X * 4)


def test_a_decorated_function_keeps_its_face():
    assert (halve.__name__, halve.__doc__, str(inspect.signature(halve))) == ("halve", "Halves.", "(x)")
    assert pickle.loads(pickle.dumps(halve)) is halve
    assert_close(halve(x=X), X / 2)


def test_a_decorated_method_serves_every_instance():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3))

        @lw.compile
        def forward(self, x):
            return x * self.weight

    with lw.counters.expect(graphs=1):
        for model in (Model(), Model()):
            assert_close(model(X), X * model.weight)


def test_a_compiled_module_is_the_same_module():
    model = Net()
    fast = lw.compile(model)
    assert isinstance(fast, Net)
    assert repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert fast.linear.weight is model.linear.weight
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    fast.scale = 5.0
    assert fast.eval() is fast
    assert (model.scale, model.training) == (5.0, False)


def test_the_original_stays_eager_and_methods_of_the_copy_do_not():
    model = Net()
    fast = lw.compile(model)
    with lw.counters.expect(graphs=0):
        expected = model(X)
    with lw.counters.expect(graphs=1):
        assert_close(fast.twice(X), expected * 2)


def test_calling_forward_is_compiled_and_skips_hooks():
    model = Net()
    fast = lw.compile(model)
    model.register_forward_hook(lambda module, args, output: output + 1)
    with lw.counters.expect(graphs=2):
        for _ in range(2):
            assert_close(fast.forward(X), model.forward(X))
            assert_close(fast(X), model(X))


def test_in_place():
    model, other = Net(), Net()
    model.register_forward_hook(lambda module, args, output: output + 1)
    expected = model(X, shift=2)
    assert lw.compile(model, inplace=True, fullgraph=True) is model
    with lw.counters.expect(graphs=1):
        assert_close(model(X, shift=2), expected)
        other(X[:1])
    assert lw.explain(model).notes == []


def test_compiling_again_replaces_the_settings():
    model = lw.compile(lw.compile(Net(), inplace=True, dynamic=False), inplace=True, dynamic=True)
    assert type(model).__mro__[1] is Net
    with lw.counters.expect(graphs=1):
        model(X)
        model(X.repeat(2, 1))


def test_the_instances_of_a_compiled_class_share_a_graph():
    fast_class = lw.compile(Net)
    with lw.counters.expect(graphs=0):
        Net()(X)
    with lw.counters.expect(graphs=1):
        for model in (fast_class(), fast_class()):
            assert_close(model(X), Net.forward(model, X))


def test_a_class_in_place():
    class Local(Net):
        pass

    existing = Local()
    assert lw.compile(Local, inplace=True) is Local
    with lw.counters.expect(graphs=1):
        assert_close(existing(X), existing.forward(X))


def test_a_decorated_class_may_name_itself():
    @lw.compile
    class Local(Net):
        def __init__(self):
            super(Local, self).__init__(4)  # noqa: UP008

    for kind in (OldStyle, Local):
        with lw.counters.expect(graphs=1):
            assert kind()(X).shape == (2, 4)


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one)), saved_and_loaded])
@pytest.mark.parametrize(
    "make", [lambda: lw.compile(Net()), lambda: lw.compile(Net(), inplace=True), lambda: lw.compile(Net)(), Decorated]
)
def test_a_copy_is_compiled_and_has_its_own_weights(make, duplicate):
    fast = make()
    expected = fast(X)
    other = duplicate(fast)
    assert_close(other(X), expected)
    other.offset += 1
    assert_close(other(X), expected + 1)
    assert_close(fast(X), expected)
    assert lw.explain(other).graphs == 1


def test_a_slice_of_a_compiled_sequential():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1))
    assert_close(lw.compile(model)[:2](X), model[:2](X))


def test_to_another_dtype():
    fast = lw.compile(Net())
    fast(X)
    assert fast.to(torch.float64) is fast
    assert fast(X.double()).dtype == torch.float64
    with pytest.raises(RuntimeError, match="dtype"):
        fast(X)


@pytest.mark.parametrize("outer", [lw.compile, functools.partial(torch.compile, backend="eager")])
@pytest.mark.parametrize("inplace", [False, True])
def test_what_is_compiled_is_taken_into_an_outer_graph(outer, inplace):
    inner = lw.compile(Net(), inplace=inplace)
    parent = nn.Sequential(inner, nn.Tanh())
    assert list(parent.state_dict()) == ["0.offset", "0.linear.weight", "0.linear.bias"]
    actual = outer(lambda x: halve(parent(x)), fullgraph=True)(X)
    assert lw.explain(inner).graphs == 0
    assert_close(actual, Net.forward(inner, X).tanh() / 2)


def test_disabled():
    fast = lw.compile(Net(), enabled=False)
    with lw.counters.expect(graphs=0):
        assert_close(fast(X), Net.forward(fast, X))
    assert "enabled" in str(lw.explain(fast))


def generator(x):
    yield x


@pytest.mark.parametrize(
    ("target", "keywords", "error", "message"),
    [
        (3, {}, TypeError, "takes a function.*not 3"),
        (None, {}, TypeError, "not None"),
        (Scaler, {}, TypeError, "module class"),
        (generator, {}, TypeError, "generator"),
        (abs, {"inplace": True}, ValueError, "inplace=True is for a module"),
        (nn.LazyLinear(2), {"inplace": True}, ValueError, "call it before compiling it in place"),
        (abs, {"fullgraph": "yes"}, ValueError, "fullgraph must be True or False"),
        (abs, {"full_graph": True}, TypeError, "did you mean 'fullgraph'"),
        (abs, {"backend": "nvcc"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments(target, keywords, error, message):
    with pytest.raises(error, match=message):
        lw.compile(target, **keywords)


def test_forward_is_compiled_in_place_too():
    model, x = lw.compile(nn.Linear(3, 2), inplace=True), torch.randn(4, 3)
    assert lw.explain(model).notes == ["no call has been compiled yet"]
    with torch.no_grad(), lw.counters.expect(graphs=1):
        torch.testing.assert_close(model.forward(x), x @ model.weight.T + model.bias)
