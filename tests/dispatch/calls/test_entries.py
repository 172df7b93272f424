"""Entries: results, side effects, their form as data, and what is left with Dynamo."""

import collections
import dataclasses
import gc
import json
import subprocess
import sys
import textwrap
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.dispatch.entries import interpreter, linker
from lampwork.dispatch.entries.entry import Entry
from lampwork.dispatch.entries.interpreter import NO_HEADERS, Extension
from lampwork.dispatch.entries.linker import Mismatch, link
from lampwork.frontend.dynamo.records import Call
from lampwork.support.config import resolve
from lampwork.support.pytorch import literals

X = torch.arange(6.0).reshape(2, 3)
calls = 0


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    label: str = "sum"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    total: torch.Tensor


class Pair(typing.NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class State:
    def __init__(self):
        self.items, self.tensor, self.table = [X * 2], X * 3, {"old": 1}


def entries(fast):
    return fast._lampwork_dispatcher.state.entries


def plain(value):
    """Types, structure and numbers, in a form that `==` compares."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), [plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, State):
        return plain(vars(value))
    return type(value), [*map(plain, value)] if isinstance(value, list | tuple | collections.deque) else value


RESULTS = {
    "nothing": lambda x: None,
    "argument": lambda x: x,
    "constants": lambda x: (x + 1, 3, "a", 2.5, None, torch.int8, x.device, x.shape, slice(1, 2), {1, 2}),
    "nested": lambda x: {"a": [x + 1, (x * 2, [])], 3: {"b": x}},
    "ordered dict": lambda x: collections.OrderedDict(b=x + 1, a=x),
    "default dict": lambda x: collections.defaultdict(list, a=[x + 1]),
    "named tuple": lambda x: Pair(x - 1, x + 1),
    "torch's named tuple": lambda x: x.max(0),
    "dataclass": lambda x: Result(x.sum()),
    "frozen dataclass": lambda x: Frozen(x.sum()),
    "numbers from data": lambda x: (x.sum().item(), x.long().sum().item(), x.nonzero().shape[0]),
}


@pytest.mark.usefixtures("each_interpreter")
@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_is_rebuilt_by_the_recipe(kind):
    fast = lw.compile(RESULTS[kind], fullgraph=True)
    for x in (X, X + 1):
        assert plain(fast(x)) == plain(RESULTS[kind](x))
    assert len(entries(fast)) == 1


def test_each_result_has_its_own_containers_and_keeps_their_sharing():
    @lw.compile(fullgraph=True)
    def function(x, passed):
        shared = [x + 1]
        return shared, shared, [], passed

    passed = []
    first, second = function(X, passed), function(X, passed)
    assert first[0] is first[1]
    assert first[2] is not second[2]
    assert first[3] is passed


def append(x, state):
    state.items.append(x + 1)
    return state.items.pop(0)


def swap(x, state):
    old, state.tensor = state.tensor, x + state.tensor
    return old


def update(x, state):
    state.table["new"] = x * 2
    state.table.pop("old", None)
    return x + 1


def delete(x, state):
    del state.tensor
    state.made = Result(x.sum())
    return state.made


@pytest.mark.usefixtures("each_interpreter")
@pytest.mark.parametrize("function", [append, swap, update, delete])
def test_side_effects_are_replayed(function):
    fast = lw.compile(function, fullgraph=True)
    for x in (X, X + 1):
        ours, eagers = (State(), State())
        assert plain(fast(x, ours)) == plain(function(x, eagers))
        assert plain(ours) == plain(eagers)
    assert len(entries(fast)) == 1


def test_counters_in_a_global_a_closure_and_a_module(monkeypatch):
    monkeypatch.setitem(globals(), "calls", torch.tensor(0))
    last = None

    class Counting(nn.Module):
        def forward(self, x):
            global calls
            nonlocal last
            calls = calls + 1
            self.steps += 1
            last = x * self.steps
            return x + calls

    model = Counting()
    model.steps = 0
    fast = lw.compile(model, fullgraph=True, recompile_limit=2, on_limit="error")
    for step in range(1, 6):
        assert_close(fast(X), X + step)
        assert (calls, model.steps) == (step, step)
        assert_close(last, X * step)
    assert len(entries(fast)) == 2


def test_tracing_leaves_no_compiled_function_in_the_users_globals():
    before = set(globals())
    lw.compile(lambda x: x + 1)(X)
    assert {name for name in set(globals()) - before if not name.startswith("__import_")} == set()


@pytest.mark.parametrize(
    "value",
    [None, True, 2**70, -0.0, float("inf"), 1j, "a", b"a", (1, [2.0, {3}]), slice(1, None), range(3), ...,
     torch.Size([2]), torch.bfloat16, torch.channels_last, torch.strided, torch.device("cpu"), frozenset("ab")],
)  # fmt: skip
def test_a_literal_survives_json(value):
    entry = Entry.from_json(
        {"format": 1, "guards": [["literal", [], [literals.encode(value)]]], "recipe": [], "result": 0}
    )
    decoded = literals.decode(Entry.from_json(json.loads(json.dumps(entry.to_json()))).guards[0].literals[0])
    assert (type(decoded), decoded) == (type(value), value)
    assert literals.encode(decoded) == literals.encode(value)


def test_an_entry_of_another_format_is_refused():
    with pytest.raises(ValueError, match="format 2"):
        Entry.from_json({"format": 2})


SCRIPT = """
    import dataclasses, json, pathlib, sys
    import torch
    import lampwork as lw
    from lampwork.dispatch.entries.entry import Entry
    from lampwork.frontend.dynamo.records import Call
    from lampwork.dispatch.entries.linker import link
    from lampwork.dispatch.entries.interpreter import MISS

    @dataclasses.dataclass
    class Result:
        total: torch.Tensor

    class Model(torch.nn.Linear):
        def forward(self, x):
            return Result(x @ self.weight)

    model, x, file = Model(3, 3), torch.ones(2, 3), pathlib.Path(sys.argv[1])
    if file.exists():
        entry = Entry.from_json(json.loads(file.read_text()))
        walk = link(entry, Call(model, (x,), {}), globals(), lambda: lambda weight, x: [x @ weight]).interpreter.run
        assert torch.equal(walk(model, (x,), {}).total, model(x).total)
        assert walk(model, (x[:1],), {}) is MISS
        assert "torch._dynamo" not in sys.modules
    else:
        fast = lw.compile(model)
        fast(x)
        (linked,) = fast._lampwork_dispatcher.state.entries
        assert linked.entry.portable
        file.write_text(json.dumps(linked.entry.to_json()))
"""


def test_an_entry_runs_in_another_process_without_dynamo(tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    for _ in range(2):
        subprocess.run([sys.executable, script, tmp_path / "entry.json"], check=True)


def test_an_entry_does_not_link_to_other_code():
    fast = lw.compile(lambda x: x + 1)
    fast(X)
    with pytest.raises(Mismatch):
        link(entries(fast)[0].entry, Call(lambda x: x + 2, (X,), {}), globals(), None)


def test_an_entry_that_depends_on_one_object_is_not_portable_and_lets_it_die():
    layer = nn.Linear(3, 3)
    fast = lw.compile(lambda x, layer: x + id(layer) % 7, fullgraph=True)
    assert_close(fast(X, layer), X + id(layer) % 7)
    assert not entries(fast)[0].entry.portable
    reference, other = weakref.ref(layer), nn.Linear(3, 3)
    del layer
    gc.collect()
    assert reference() is None
    assert_close(fast(X, other), X + id(other) % 7)


def same_key(x, first, second):
    table = {id(first): 1}
    return x + table.get(id(second), 0)


@pytest.mark.usefixtures("each_interpreter")
@pytest.mark.parametrize("pairs", [("ab", "ba", "aa", "bb"), ("aa", "bb", "ab", "ba")])
def test_an_id_that_is_only_a_key_ties_an_entry_to_no_object(pairs):
    objects, fast = {"a": nn.ReLU(), "b": nn.ReLU()}, lw.compile(same_key, fullgraph=True)
    for first, second in pairs:
        assert_close(fast(X, objects[first], objects[second]), X + (first == second))
    assert [linked.entry.portable for linked in entries(fast)] == [True, True]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, one, known: x + (id(one) in known),
        lambda x, one, known: x + (id(one) in dict(known)),
        lambda x, one, known: x + (id(one) in set(known)),
        lambda x, one, known: x + (id(one) == next(iter(known))),
        lambda x, one, known: (x + 1, {id(one): 1}),
        lambda x, one, known: x + (id(one) in dict(known)) + asked_once(),
    ],
    ids=["member", "copy", "set", "equal", "returned", "held"],
)
def test_an_id_that_meets_the_outside_is_guarded(function, order):
    objects, fast = [nn.ReLU(), nn.ReLU()], lw.compile(function, fullgraph=True)
    known = {id(objects[0]): 1}
    for one in objects[::order]:
        assert plain(fast(X, one, known)) == plain(function(X, one, known))


@torch.compiler.assume_constant_result
def asked_once():
    return 2


@torch.compiler.allow_in_graph
def taken_whole(x):
    return x * 2


@pytest.mark.parametrize(
    ("function", "tie"),
    [
        (lambda x: x + id(State) % 7, "id of an object"),
        (lambda x: x * asked_once(), "asked_once was not traced"),
        (lambda x: taken_whole(x), "taken_whole was not traced"),
    ],
)
def test_what_no_other_process_can_check_ties_an_entry_to_this_one(function, tie, monkeypatch):
    fast = lw.compile(function, fullgraph=True)
    assert_close(fast(X), function(X))
    entry = entries(fast)[0].entry
    assert not entry.portable
    assert tie in entry.tie
    monkeypatch.setattr(linker, "THIS_PROCESS", "another")
    with pytest.raises(Mismatch):
        link(entry, Call(function, (X,), {}), globals(), None)


LIBRARY = """
    import dataclasses, enum
    from collections.abc import Iterable
    import torch

    class Mode(enum.Enum):
        FAST = 2

    def scaled(factor):
        def decorate(method):
            def wrapper(self):
                return method(self) * factor
            return wrapper
        return decorate

    class Marker:
        pass

    @dataclasses.dataclass
    class Sum:
        total: torch.Tensor
        extra: int = 3
        offset = 4

        def __post_init__(self):
            self.total = self.total + 5

        @scaled(6)
        def value(self):
            return self.total + self.extra + self.offset

    class Result(Sum):
        pass

    class Base(torch.nn.Module):
        def forward(self, x, shift=7):
            return x * 8 + shift + self.bias + self.half_of(x)

        @property
        def bias(self):
            return 9

        @staticmethod
        def half_of(x):
            return x / 2

    class Model(Base):
        def forward(self, x):
            result = Result(super().forward(x))
            facts = [all(n > 0 for _, n in enumerate(x.shape)), isinstance(x.shape, Iterable)]
            facts.append(isinstance(result, Marker))
            return result.value() * Mode.FAST.value + sum(facts)
"""
EDITS = {
    "enum": ("FAST = 2", "FAST = 1"),
    "default of a field": ("int = 3", "int = 1"),
    "class attribute": ("offset = 4", "offset = 1"),
    "constructor": ("total + 5", "total + 1"),
    "decorator's argument": ("scaled(6)", "scaled(1)"),
    "decorated method": ("+ self.extra", "- self.extra"),
    "default argument": ("shift=7", "shift=1"),
    "super": ("x * 8", "x * 1"),
    "property": ("return 9", "return 1"),
    "static method": ("x / 2", "x / 1"),
    "base": ("Result(Sum)", "Result(Sum, Marker)"),
    "override": ("(Sum):\n        pass", "(Sum):\n        def __post_init__(self): pass"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_entry_links_to_its_code_loaded_anew_and_not_once_that_is_edited(edit, monkeypatch):
    def load(source):
        module = types.ModuleType("library")
        monkeypatch.setitem(sys.modules, "library", module)
        exec(textwrap.dedent(source), vars(module))
        return module.Model(), vars(module)

    model, _ = load(LIBRARY)
    fast = lw.compile(model, fullgraph=True)
    expected = fast(X)
    text = json.dumps(entries(fast)[0].entry.to_json())
    entry = Entry.from_json(json.loads(text))
    assert entry.tie is None
    assert "torch._dynamo" not in text

    model, scope = load("\n" + LIBRARY)
    assert (
        link(entry, Call(model, (X,), {}), scope, lambda: lambda x: [expected]).interpreter.run(model, (X,), {})
        is expected
    )

    model, scope = load(LIBRARY.replace(*EDITS[edit]))
    assert not torch.equal(model(X), expected)
    with pytest.raises(Mismatch):
        link(entry, Call(model, (X,), {}), scope, None)


class Tagged(torch.Tensor):
    pass


def test_what_no_entry_can_express_stays_with_dynamo():
    function, argument = lambda x: x * 2, X.as_subclass(Tagged)
    fast = lw.compile(function, fullgraph=True)
    with lw.counters.expect(graphs=1):
        for offset in range(3):
            actual, expected = fast(argument + offset), function(argument + offset)
            assert type(actual) is type(expected)
            assert_close(actual, expected)
    assert entries(fast) == ()
    assert "dispatched by Dynamo" in str(lw.explain(fast))
    assert fast(argument[:1]).shape == (1, 3)
    assert len(lw.explain(fast).recompiles) == 1


def test_without_headers_the_walk_stays_in_python(monkeypatch, tmp_path):
    monkeypatch.setattr(interpreter.sysconfig, "get_path", lambda name: str(tmp_path))
    extension = interpreter.Extension()
    extension.build(resolve())
    assert (extension.module, extension.obstacle) == (None, interpreter.NO_HEADERS)


def test_the_extension_is_not_counted_as_a_run_of_the_compiler(tmp_path):
    extension = interpreter.Extension()
    with lw.counters.expect(cc_runs=0):
        extension.build(resolve(cache_dir=tmp_path))
    assert extension.module or extension.obstacle == interpreter.NO_HEADERS


@pytest.mark.usefixtures("each_interpreter")
def test_an_error_in_the_graph_is_not_taken_for_a_miss():
    fast = lw.compile(lambda x, index: x[index], fullgraph=True)
    fast(X, torch.tensor([1]))
    with lw.counters.expect(graphs=0), pytest.raises(IndexError):
        fast(X, torch.tensor([2]))


@pytest.mark.usefixtures("each_interpreter")
def test_a_graph_with_very_many_arguments():
    tensors = [X + number for number in range(100)]
    fast = lw.compile(lambda tensors: torch.stack(tensors), fullgraph=True)
    assert_close(fast(tensors), torch.stack(tensors))


def test_the_extension_is_built_again_with_another_compiler():
    extension = Extension()
    for cc in ("false", None):
        extension.start(resolve(cc=cc))
        extension.wait()
    assert extension.module or extension.obstacle == NO_HEADERS
