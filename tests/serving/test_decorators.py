import copy
import dataclasses
import pickle
from typing import Optional

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import lampwork as lw
from tests.engines import slow_with_inductor
from tests.serving.operators import LOG, mixed

pytestmark = pytest.mark.both_machines
SERVING = {"split_ops": ["serving_tests::mix"], "replay_sizes": (1, 2)}
COUNTERS = ("graphs", "pieces", "capturable_pieces", "piece_compilations", "captures")


@lw.support_compile
class Layer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return mixed(x + x) * 3


@lw.ignore_compile
class Ignored(Layer):
    pass


@lw.support_compile
class Again(Ignored):
    pass


@lw.support_compile(enable_if=lambda module: module.is_fast)
class Child(nn.Module):
    def __init__(self, is_fast):
        super().__init__()
        self.is_fast = is_fast

    def forward(self, x: Tensor) -> Tensor:
        return mixed(x + x) * 3


@lw.support_compile(enable_if=lambda module: module.is_fast)
class Parent(nn.Module):
    def __init__(self, is_fast):
        super().__init__()
        self.is_fast, self.first, self.second = is_fast, Child(not is_fast), Child(not is_fast)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(mixed(self.first(x)))


@pytest.mark.parametrize("first_batch", [32, 1])
@pytest.mark.parametrize(
    ("build", "operators", "counts"),
    [
        (Layer, 1, (1, 3, 2, 2, 4)),
        (Ignored, 1, (0, 0, 0, 0, 0)),
        (Again, 1, (1, 3, 2, 2, 4)),
        (lambda: Parent(False), 3, (2, 6, 4, 4, 8)),
        (lambda: Parent(True), 3, (1, 7, 4, 4, 8)),
    ],
    ids=["decorated", "ignored", "decorated again", "children", "parent"],
)
@torch.inference_mode()
def test_counters(build, operators, counts, first_batch, device):
    with lw.options(**SERVING):
        model = build()
    with lw.options(enabled=False):
        eager = build()

    def check(batch, metadata):
        x = torch.randn(batch, 8, device=device)
        LOG.clear()
        result = model(x)
        assert LOG == [metadata] * operators  # noqa: SIM300
        assert_close(result, eager(x))

    with lw.counters.expect(**dict(zip(COUNTERS, counts, strict=True))), lw.forward_context(5):
        check(first_batch, 5)
        with lw.forward_context(7):
            for batch in (2, 1, 2):
                check(batch, 7)


def graphs_for(model, *calls):
    before = lw.counters.graphs
    for call in calls:
        model(*call)
    return lw.counters.graphs - before


def test_annotations_say_what_is_dynamic():
    @lw.support_compile(backend="eager")
    class Annotated(nn.Module):
        def forward(self, x: "torch.Tensor", y: Optional[Tensor], z: Tensor | None, gain: Tensor, other):  # noqa: UP045
            return x.sum() + y.sum() + z.sum() * gain + other.sum()

    def call(x, y, z, other):
        return torch.ones(x, 2), torch.ones(y), torch.ones(z), torch.tensor(2.0), torch.ones(other)

    model = Annotated()
    assert graphs_for(model, call(1, 4, 4, 3), call(5, 1, 2, 3), call(7, 3, 1, 3)) == 1
    assert graphs_for(model, call(7, 3, 1, 4)) == 1


@slow_with_inductor
def test_code_that_branches_on_a_size_gets_another_graph(device):
    @lw.support_compile(**SERVING)
    class Branching(nn.Module):
        def forward(self, x: Tensor):
            return mixed(x) + (100 if len(x) == 1 else -1 if len(x) > 4 else 0)

    model = Branching()
    with lw.counters.expect(graphs=3):
        for batch in (8, 2, 1, 2, 1, 9, 3):
            x = torch.randn(batch, 4, device=device)
            assert_close(model(x), model.forward(x))


def test_enable_if_is_asked_once_the_outermost_constructor_ends():
    asked = []

    @lw.support_compile(enable_if=lambda module: asked.append(module.late) or module.late, backend="eager")
    class Base(nn.Module):
        def forward(self, x: Tensor):
            return x + 1

    class Derived(Base):
        def __init__(self, late):
            super().__init__()
            self.late = late

    @dataclasses.dataclass(eq=False)
    class Data(Base):
        late: bool

        def __post_init__(self):
            super().__init__()

    fast, slow = Derived(True), Derived(False)
    assert asked == [True, False]
    fast.late, slow.late = False, True
    assert [graphs_for(model, [torch.ones(2)]) for model in (fast, slow, Data(True))] == [1, 0, 1]
    assert asked == [True, False, True]


def test_a_class_that_is_decorated_twice_is_wrapped_once():
    assert Again.__call__ is Layer.__call__
    assert type(Again()) is Again
    with pytest.raises(TypeError, match="not compiled"):
        lw.explain(Ignored())


def test_options_are_taken_at_construction():
    with lw.options(enabled=False):
        eager = Layer()
    fast = Layer()
    with lw.options(enabled=False):
        assert graphs_for(fast, [torch.ones(2, 8)]) == 1
    assert graphs_for(eager, [torch.ones(2, 8)]) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@slow_with_inductor
def test_a_copy_compiles_with_the_same_options(duplicate, device):
    with lw.options(**SERVING):
        model = Child(True)
    x = torch.randn(2, 8, device=device)
    expected = model(x)
    with lw.counters.expect(graphs=1, captures=2):
        assert_close(duplicate(model)(x), expected)
    assert model.state_dict() == {}


@slow_with_inductor
def test_warmup_leaves_nothing_to_compile_or_record(device):
    with lw.options(**SERVING):
        model = Layer()
    lw.warmup(
        model,
        [
            (torch.ones(4, 8, device=device),),
            {"x": torch.ones(2, 8, device=device)},
            (torch.ones(2, 8, device=device),),
            (torch.ones(1, 8, device=device),),
        ],
    )
    with lw.no_recompile(), lw.counters.expect(captures=0, replays=4):
        for batch in (1, 2, 9):
            model(torch.ones(batch, 8, device=device))
    with lw.no_recompile(), pytest.raises(lw.RecompileError, match="shape of x"):
        model(torch.ones(2, 9, device=device))


def test_padded_size():
    assert [lw.padded_size(n, (8, 1, 4)) for n in (0, 1, 2, 4, 5, 9)] == [1, 1, 4, 4, 8, 9]
    assert lw.padded_size(3, ()) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lw.support_compile(split_ops=["serving_tests::mux"]), ValueError, "no serving_tests::mux"),
        (lambda: lw.compile(abs, split_ops="mix"), ValueError, "namespace::name.*'mix'"),
        (lambda: lw.support_compile(replay_sizes=(0, 2)), ValueError, r"replay_sizes.*\(0, 2\)"),
        (lambda: lw.compile(abs, compile_sizes=[1.5]), ValueError, r"compile_sizes.*1\.5"),
        (lambda: lw.compile(abs, replay="all"), ValueError, "replay.*'all'"),
        (lambda: lw.support_compile(dynamic={"y": 0})(type("A", (Layer,), {})), ValueError, "'y'.*not an argument"),
        (lambda: lw.support_compile(dynamic={"x": 2})(type("A", (Layer,), {}))()(torch.ones(2, 8)), ValueError, "2 of"),
        (lambda: lw.support_compile(len), TypeError, "support_compile.*len"),
        (lambda: lw.support_compile()(Layer()), TypeError, r"not Layer\(\)"),
        (lambda: lw.ignore_compile(dict), TypeError, "ignore_compile.*dict"),
        (lambda: lw.support_compile(enable_if=True), TypeError, "enable_if"),
        (lambda: lw.warmup(Layer(), [torch.ones(2)]), TypeError, "call 0.*Tensor"),
        (lambda: lw.forward_context(None, key=[]).__enter__(), TypeError, "hashable"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
