"""Whatever a graph was traced from, a change to it takes effect at the next call, and nothing else recompiles."""

import contextlib
import contextvars
import enum
import math
import random
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from lampwork.dispatch.entries import interpreter

pytestmark = pytest.mark.usefixtures("each_interpreter")

X = torch.arange(6.0).reshape(2, 3) - 2
GAIN = 2


def helper(x, by=1):
    return x + by


def settled(fast, *arguments):
    """Calls it until the interpreter in C has come to rely on its witnesses."""
    return [fast(*arguments) for _ in range(4)][-1]


def make_model():
    class Base(nn.Module):
        def forward(self, x):
            return self.activate(x)

        def activate(self, x):
            return x.tanh()

    class Block(Base):
        pass

    class Aliases:
        names = {"shift": "real_shift"}

        def __init__(self):
            self.power, self.other = 1, 2

        def __getattribute__(self, name):
            return super().__getattribute__(super().__getattribute__("names").get(name, name))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.aliases = Aliases()
            self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), Block())
            self.scale, self.config, self.terms = 2.0, types.SimpleNamespace(mode="a"), [1, 2]

        def forward(self, x):
            x = helper(self.layers(x)) * self.scale * GAIN + sum(self.terms) + getattr(self, "extra", 0)
            x = x**self.aliases.power + hasattr(self.aliases, "shift")
            return x if self.config.mode == "a" else -x

    return Model().eval()


def negated(self, x):
    return -x


CHANGES = {
    "data": lambda m, patch: m.layers[0].weight.data.add_(1),
    "assigned state": lambda m, patch: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}, assign=True),
    "new parameter": lambda m, patch: setattr(m.layers[0], "weight", nn.Parameter(torch.eye(3))),
    "no bias": lambda m, patch: setattr(m.layers[0], "bias", None),
    "attribute": lambda m, patch: setattr(m, "scale", 3.0),
    "new attribute": lambda m, patch: setattr(m, "extra", 3),
    "nested attribute": lambda m, patch: setattr(m.config, "mode", "b"),
    "list item": lambda m, patch: m.terms.__setitem__(0, 5),
    "list length": lambda m, patch: m.terms.append(5),
    "hook": lambda m, patch: m.register_forward_hook(lambda module, args, output: output + 1),
    "inner hook": lambda m, patch: m.layers[0].register_forward_hook(lambda module, args, output: output + 1),
    "inner pre-hook": lambda m, patch: m.layers[2].register_forward_pre_hook(lambda module, args: args[0] + 1),
    "forward": lambda m, patch: setattr(m, "forward", torch.sin),
    "inner forward": lambda m, patch: setattr(m.layers[2], "forward", torch.sin),
    "class's forward": lambda m, patch: setattr(type(m), "forward", negated),
    "inner class's forward": lambda m, patch: setattr(type(m.layers[2]), "forward", negated),
    "inner base's forward": lambda m, patch: setattr(type(m.layers[2]).__base__, "forward", negated),
    "inner class's method": lambda m, patch: setattr(type(m.layers[2]), "activate", negated),
    "inner class's call": lambda m, patch: setattr(type(m.layers[2]), "__call__", negated),
    "forward's code": lambda m, patch: setattr(type(m.layers[2]).forward, "__code__", negated.__code__),
    "torch's forward": lambda m, patch: patch.setattr(nn.Linear, "forward", negated),
    "submodule": lambda m, patch: m.layers.__setitem__(2, nn.Sigmoid()),
    "appended submodule": lambda m, patch: m.layers.append(nn.Sigmoid()),
    "train": lambda m, patch: m.train(),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3),
    "helper": lambda m, patch: patch.setitem(globals(), "helper", lambda x: x - 1),
    "class attribute": lambda m, patch: setattr(type(m), "extra", 3),
    "buffer for an attribute": lambda m, patch: m.register_buffer("extra", torch.ones(3)),
    "class": lambda m, patch: setattr(m.layers[2], "__class__", nn.Sigmoid),
    "vars": lambda m, patch: setattr(m, "__dict__", {**vars(m), "scale": 3.0}),
    "behind a look-up": lambda m, patch: setattr(m.aliases, "power", 2),
    "new behind a look-up": lambda m, patch: setattr(m.aliases, "real_shift", 2),
    "in a look-up": lambda m, patch: type(m.aliases).names.update(power="other"),
    "default": lambda m, patch: patch.setattr(helper, "__defaults__", (7,)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_takes_effect_at_the_next_call(change, monkeypatch):
    model = make_model()
    fast = lw.compile(model, fullgraph=True)
    before = settled(fast, X)
    CHANGES[change](model, monkeypatch)
    with lw.counters.expect(graphs=0 if change in ("data", "assigned state", "new parameter") else 1):
        after = fast(X)
        assert_close(fast(X), after)
    assert_close(after, model(X))
    assert not torch.allclose(after, before)
    assert lw.explain(fast).notes == []


@pytest.mark.parametrize("inplace", [False, True])
@torch.no_grad()
def test_both_interpreters_agree_while_things_change_and_change_back(inplace):
    model, other = make_model(), make_model()
    fast = lw.compile(model, inplace=inplace)
    fast(X)
    (linked,) = fast._lampwork_dispatcher.state.entries
    swaps = [
        (model, "scale", 3.0),
        (model, "unrelated", None),
        (model, "terms", [1, 2]),
        (model, "layers", other.layers),
        (model.layers[1], "eps", float("1e-5")),
        (model.layers[0], "weight", nn.Parameter(torch.eye(3))),
        (model.aliases, "power", 2),
        (type(model.layers[2]).__base__, "activate", negated),
        (helper, "__defaults__", (7,)),
    ]
    generator, hits = random.Random(0), 0
    for _ in range(100):
        with contextlib.ExitStack() as undo:
            for owner, name, value in generator.sample(swaps, generator.randrange(3)):
                undo.callback(setattr, owner, name, getattr(owner, name, 0))
                setattr(owner, name, value)
            for _ in range(generator.randrange(6)):
                call = (nn.Module.__call__.__get__(model) if inplace else model, (X,), {})
                result = linked.interpreter.run(*call)
                assert (result is interpreter.MISS) == (linked.interpreter.check(*call)[1] is not None)
                if result is not interpreter.MISS:
                    hits += 1
                    assert_close(result, model.forward(X))
    assert hits > 50


@pytest.mark.parametrize("restless", [False, True])
@torch.no_grad()
def test_an_unchanged_model_is_not_checked_again(restless, monkeypatch):
    if not interpreter.extension.module or sys.version_info >= (3, 13):
        pytest.skip("only the interpreter in C has witnesses, and only where dicts have versions")
    model = make_model()
    model.layers.extend(nn.Linear(3, 3) for _ in range(30))
    fast = lw.compile(model)
    for count in range(30):
        if restless:
            monkeypatch.setitem(globals(), "unrelated", count)
        fast(X)
    (linked,) = fast._lampwork_dispatcher.state.entries
    assert interpreter.extension.module.guards_left(linked.interpreter.program) < len(linked.interpreter.guards) / 5


@torch.no_grad()
def test_a_removed_hook_goes_back_to_the_first_graph():
    model = make_model()
    fast = lw.compile(model)
    expected = settled(fast, X)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 2):
        assert_close(fast(X), model(X))
    with lw.counters.expect(graphs=0):
        assert_close(fast(X), expected)


@torch.no_grad()
def test_swapping_low_rank_weights_does_not_recompile():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(3, 3)
            self.adapter = self.new_adapter()

        def new_adapter(self):
            return nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False))

        def forward(self, x):
            return self.base(x) + self.adapter(x)

    model = Adapted()
    fast = lw.compile(model)
    with lw.counters.expect(graphs=1):
        for _ in range(3):
            assert_close(fast(X), model(X))
            model.adapter = model.new_adapter()


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x, k: x.long() * k, [1, 1.0, True]),
        (lambda x, k: 1 / (x * k[0]), [(0.0,), (-0.0,), (math.nan,)]),
        (lambda x, k: x.to(k), [torch.float64, torch.int8]),
        (lambda x, k: x[k], [slice(0, 1), slice(1, 2), None, ...]),
        (lambda x, k: x * k.value, list(Mode)),
        (lambda x, k: k(x), [torch.sin, torch.cos, helper, lambda x: -x]),
        (lambda x, k: torch.stack([x * v for v in k.values()]), [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1}]),
        (lambda x, k: x + k.get("a", 0), [{}, {"a": 1}]),
        (lambda x, k: x + ("a" in k), [{"a"}, {"b"}]),
        (lambda x, k: x + (x is k) + k, [X.clone(), X, X.clone()]),
        (lambda x, k: x + (x is k) + k, [X, X.clone()]),
        (lambda x, k: k + k.is_contiguous(), [X.clone(), X.t().contiguous().t(), X.double(), X[0], 3]),
        (lambda x, k: k + k.requires_grad, [X.clone(), X.clone().requires_grad_()]),
    ],
)
def test_arguments_that_only_look_alike(function, arguments):
    def outcome(run, argument):
        try:
            return run(X, argument)
        except AttributeError:
            return None

    fast = lw.compile(function, dynamic=False)
    for argument in arguments * 2:
        assert_close(outcome(fast, argument), outcome(function, argument), equal_nan=True)


def test_a_closure_sees_its_variable_change():
    factor = 2
    fast = lw.compile(lambda x: x * factor)
    assert_close(settled(fast, X), X * 2)
    factor = "two"
    with pytest.raises(TypeError):
        fast(X)


def test_a_fresh_closure_of_the_same_code_does_not_recompile():
    fast = lw.compile(lambda x, function: function(x), fullgraph=True)
    with lw.counters.expect(graphs=1):
        for offset in (X + 1, X + 2):
            assert_close(fast(X, lambda x, offset=offset: x + offset), X + offset)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_global_settings(context):
    def function(x):
        return x @ x.t() * torch.is_grad_enabled(), torch.ones(1).device.type

    fast = lw.compile(function, fullgraph=True)
    fast(X)
    with context(), lw.counters.expect(graphs=1):
        for _ in range(2):
            (actual, device), (expected, expected_device) = fast(X), function(X)
            assert_close(actual, expected)
            assert device == expected_device


def test_the_thread_count_matters_only_to_code_that_reads_it():
    indifferent, reader = lw.compile(lambda x: x + 1), lw.compile(lambda x: x + torch.get_num_threads())
    threads = torch.get_num_threads()
    indifferent(X), reader(X)
    try:
        torch.set_num_threads(threads + 1)
        with lw.counters.expect(graphs=0):
            indifferent(X)
        assert_close(reader(X), X + threads + 1)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.Tensor.sin, torch.Tensor.cos),
        (torch.Tensor.sin_, torch.cos),
        (torch.Tensor.__neg__, torch.Tensor.__abs__),
        (torch.Tensor.__invert__, torch.Tensor.exp),
    ],
)
@pytest.mark.parametrize("breaks", [False, True])
def test_a_method_of_tensors_that_is_held_in_a_variable(first, second, breaks):
    class Applying(nn.Module):
        def forward(self, x):
            if breaks:
                torch._dynamo.graph_break()
            return self.function(x)

    model, x = Applying(), X > 0 if first is torch.Tensor.__invert__ else X
    fast = lw.compile(model)
    for model.function, is_new_process in ((first, False), (second, False), (first, True)):
        if is_new_process:
            lw.reset()
        assert_close(fast(x.clone()), model(x.clone()))


def test_a_bound_slot_and_checkpoint_that_are_held_in_variables():
    fast = lw.compile(lambda x, operate, run: run(torch.sin, x, use_reentrant=False) * operate(3))
    for operate, run in [((2).__mul__, checkpoint), ((2).__add__, checkpoint), ((2).__add__, lambda f, x, **_: x)]:
        assert_close(fast(X, operate, run), run(torch.sin, X, use_reentrant=False) * operate(3))


@pytest.mark.parametrize("as_a_set", [set, frozenset, lambda table: {"c"}.union(table), lambda table: {*table}])
def test_the_keys_that_a_set_was_made_of(as_a_set):
    fast = lw.compile(lambda x, table: x + ("a" in as_a_set(table)))
    assert [fast(torch.zeros(()), {key: 1}).item() for key in "ab"] == [1, 0]


def test_a_context_variable():
    gain = contextvars.ContextVar("gain")
    fast = lw.compile(lambda x: x * gain.get(2))
    assert_close(settled(fast, X), X * 2)
    gain.set(3)
    assert_close(fast(X), X * 3)


@torch.no_grad()
def test_a_name_that_appears_after_many_calls_is_seen(monkeypatch):
    class Base(nn.Module):
        pass

    class Scaled(Base):
        def forward(self, x):
            return x * getattr(self, "scale", 1) + abs(-2)

    fast = lw.compile(model := Scaled())
    assert_close(settled(fast, X), X + 2)
    Base.scale = 3
    assert_close(settled(fast, X), X * 3 + 2)
    monkeypatch.setitem(globals(), "abs", lambda number: number)
    assert_close(fast(X), model(X))
    assert_close(fast(X), X * 3 - 2)
