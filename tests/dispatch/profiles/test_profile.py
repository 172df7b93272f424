"""What a profile holds, and what it saves. `lw.reset()` stands for a new process."""

import functools
import hashlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from tests.dispatch.profiles.profiles import double, graphs, imported, run_job
from tests.engines import slow_with_inductor


@pytest.fixture(autouse=True)
def _plain_options(tmp_path):
    with lw.options(backend="eager", cache=False, cache_dir=tmp_path / "cache"), torch.no_grad():
        yield


TABLE = torch.ones(4)


def sources():
    (function,) = lw.profile().functions
    return function.sources


def suggested():
    return set(filter(None, lw.profile().dynamic_sources().split(",")))


class Projection(nn.Module):
    def __init__(self, inputs=4, outputs=4, device="cpu"):
        super().__init__()
        self.device = device
        self.resize(inputs, outputs)

    def resize(self, inputs, outputs):
        self.lin, self.shift = nn.Linear(inputs, outputs, device=self.device), torch.randn(outputs, device=self.device)

    def forward(self, x, y=None):
        return self.lin(x) if y is None else self.lin(x) + self.shift + y


def broken(x, y):
    x, y = x + 1, y + 1
    print(end="")
    return x * 2, y * 2


def test_a_job_remembers_what_varies(device):
    assert run_job((2, 3), (2, 4), job_id="first", device=device) == 2
    assert run_job((2, 5), (2, 6), job_id="first", device=device) == 1
    assert run_job((2, 5), (2, 6), job_id="second", device=device) == 2
    assert run_job((2, 5), (2, 6), job_id="first", cache_tag="new", device=device) == 2
    assert run_job((2, 7), (2, 8), job_id="first", device=device) == 1
    assert run_job((2, 7), (2, 8), device=device) == 2


def test_the_job_is_read_at_each_trace(device):
    fast, counts = lw.compile(double), []
    for job in ("first", "second", "first"):
        lw.reset()
        with lw.options(job_id=job):
            counts.append(graphs(fast, (2, 3), (2, 4), device=device))
    assert counts == [2, 2, 1]


def test_functions_share_sizes_only_through_a_job(device):
    assert [graphs(lw.compile(double), (2, 3), (2, 4), device=device) for _ in range(2)] == [2, 2]
    assert [graphs(lw.compile(double, job_id="job"), (2, 3), (2, 4), device=device) for _ in range(2)] == [2, 1]


def test_a_function_is_known_by_content_line_and_name(tmp_path):
    text = "def f(x): return x * 2\ng = lambda x: x * 2\nh = lambda x: x * 2\n"

    def run(folder, name, text=text):
        return run_job((2, 3), (2, 4), job_id="job", function=imported(tmp_path / folder / "model.py", text)[name])

    assert [run("here", "f"), run("moved", "f"), run("here", "g"), run("here", "h"), run("here", "g")] == [
        2,
        1,
        2,
        2,
        1,
    ]
    assert run("here", "f", text + "# edited\n") == 2


def test_functions_without_a_file():
    def typed(body):
        scope = {"__name__": "typed"}
        exec(f"def f(x): return {body}", scope)
        return scope["f"]

    functions = [typed("x * 2"), typed("x * 2"), typed("x * 3"), torch.sin, torch.sin]
    assert [run_job((2, 3), (2, 4), job_id="job", function=one) for one in functions] == [2, 1, 2, 2, 1]


def test_a_wider_linear(device):
    def run(**options):
        lw.reset()
        fast = lw.compile(model := Projection(device=device), job_id="job", **options)
        count = graphs(fast, (2, 4), (4, 4), like=model, device=device)
        model.resize(8, 8)
        return count + graphs(fast, (8, 8), like=model, device=device)

    assert [run(), run(), run(dynamic_parameters=True)] == [3, 2, 1]


@slow_with_inductor
def test_the_suggestion_grows_and_gives_one_graph(device):
    def run(**options):
        fast, suggestions = lw.compile(model := Projection(device=device), **options), []
        for batch, inputs, outputs in [(2, 4, 4), (3, 4, 4), (3, 8, 4), (3, 8, 6)]:
            model.resize(inputs, outputs)
            arguments = torch.randn(batch, inputs, device=device), torch.randn(outputs, device=device)
            assert_close(fast(*arguments), model(*arguments))
            suggestions.append(suggested())
        return suggestions

    everything = {"x", "y", "self.lin.weight", "self.lin.bias", "self.shift"}
    assert run() == [set(), {"x"}, {"x", "self.lin.weight"}, everything]
    suggestion = lw.profile().dynamic_sources()
    lw.reset()
    with lw.counters.expect(graphs=1):
        assert run(dynamic_sources=suggestion)[-1] == everything


def test_numbers_are_suggested_if_they_changed():
    class Scaling(nn.Module):
        def forward(self, x, steps, rate, fixed, fixed_rate):
            return x.clamp(min=self.floor) * steps * rate * self.count * self.gain + fixed * fixed_rate

    def run(**options):
        fast = lw.compile(model := Scaling(), **options)
        for n in (0, 1, 2):
            model.count, model.gain, model.floor = n + 1, 0.5, -float("inf")
            arguments = torch.randn(8)[2:6], n, n + 0.25, 7, 1.5
            assert_close(fast(*arguments), model(*arguments))

    run()
    assert suggested() == {"steps", "rate", "self.count"}
    scalars = {name: sizes.scalar for name, sizes in sources().items()}
    assert scalars == dict.fromkeys(["x", *suggested()]) | {"fixed": 7, "fixed_rate": 1.5, "self.gain": 0.5}
    with lw.counters.expect(graphs=1):
        run(dynamic_sources=lw.profile().dynamic_sources(), dynamic=False)


@slow_with_inductor
def test_numbers_and_strides_are_remembered(device):
    def run(step, steps):
        lw.reset()
        fast = lw.compile(lambda x, n: x * n, job_id="job")
        calls = [(torch.randn(3, 8 * k, device=device)[:, :4], k * steps) for k in (step, step + 1)]
        assert_close([fast(*call) for call in calls], [x * n for x, n in calls])
        return lw.explain(fast).graphs

    assert [run(1, 3), run(3, 5)] == [2, 1]
    assert (sources()["x"].size, sources()["x"].stride, sources()["n"].scalar) == ((3, 4), (None, 1), None)


def test_static_sizes_replace_what_was_held():
    def run(dynamic):
        lw.reset()
        fast = lw.compile(broken, dynamic=dynamic, job_id="job")
        fast(torch.ones(2, 4), torch.ones(2, 4))
        fast(torch.ones(4, 4), torch.ones(6, 8))

    run(None)
    run(False)
    for profile in (lw.profile(), lw.profile("job")):
        sizes = [{name: one.size for name, one in function.sources.items()} for function in profile.functions]
        assert sizes == [{"x": (4, 4), "y": (6, 8)}] * 2
        assert profile.dynamic_sources() == ""


@slow_with_inductor
def test_past_a_graph_break(device):
    def pending(x):
        y = x + 1
        return y * 2 + (print(end="") or y)

    assert [run_job((2, 3), (2, 4), job_id="job", function=pending, device=device) for _ in range(2)] == [4, 2]
    before, after = lw.profile("job").functions
    assert (before.name, after.name) == ("pending", f"pending resumed at {before.line + 2}")
    assert after.sources["y"].size == (2, None)
    assert lw.profile("job").dynamic_sources() == "x,y"


def test_jagged_tensors():
    fast = lw.compile(double, job_id="job", fullgraph=True)
    for ends in ([10, 13], [14, 15]):
        lw.reset()
        with lw.counters.expect(graphs=1):
            for end in ends:
                x = torch.nested.nested_tensor_from_jagged(torch.randn(end, 3), torch.tensor([0, 3, 7, end]))
                assert_close(fast(x).values(), x.values() * 2)
        (stored,) = lw.profile("job").functions
        assert {name: sizes.size for name, sizes in stored.sources.items()} == {"x": (3, None, 3)}


def test_as_text():
    def f(x, w, n):
        return x * n, w + 1

    fast = lw.compile(f)
    for length in (3, 4):
        fast(torch.ones(2, length), torch.ones(5, 6).t(), 7)
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]
    assert str(lw.profile()).splitlines() == [
        f"{__file__}:{f.__code__.co_firstlineno}: f (content hash {digest})",
        "  x: size=[2, ?] stride=[?, 1]",
        "  n: scalar=7",
        "  w: size=[6, 5] stride=[1, 6]",
        'LAMPWORK_DYNAMIC_SOURCES="x"',
    ]


@slow_with_inductor
def test_a_change_of_rank(device):
    assert run_job((2, 3), (2, 3, 4), job_id="job", device=device) == 2
    assert (sources()["x"].size, str(sources()["x"])) == (None, "size=? stride=?")
    assert run_job((5,), (6,), job_id="job", device=device) == 1


@pytest.mark.parametrize(("dynamic", "size"), [(True, (None, None)), ({"x": -1}, (2, None))])
def test_what_was_asked_for_is_recorded_as_dynamic(dynamic, size):
    lw.compile(double, dynamic=dynamic)(torch.ones(2, 3))
    assert sources()["x"].size == size


def test_reset_forgets_what_is_in_memory():
    run_job((2, 3), job_id="job")
    assert sources()["x"].size == (2, 3)
    lw.reset()
    assert lw.profile().functions == lw.profile("unknown").functions == []
    assert lw.profile("job").functions[0].sources["x"].stride == (3, 1)


@pytest.mark.parametrize("form", [lambda model: model, lambda model: model.forward])
def test_sources_are_written_as_in_the_code(form):
    captured = torch.ones(4)

    class Everything(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(4, 4, bias=False)])
            self.heads = nn.ModuleDict({"a,b": nn.Linear(4, 4, bias=False)})
            self.register_buffer("mean", torch.ones(4))

        @functools.wraps(inner := lambda self, x, *rest, mask, **more: self.sum(x, rest, mask, more) * captured)
        def forward(self, *args, inner=inner, **kwargs):
            return inner(self, *args, **kwargs)

        def sum(self, x, rest, mask, more):
            return self.heads["a,b"](self.blocks[0](x["ids"])) + self.mean + rest[0] + mask + more["z"] + TABLE

    def run(**options):
        lw.compile(form(Everything()), **options)({"ids": torch.ones(4)}, torch.ones(4), mask=torch.ones(4), z=2)

    run()
    names = {"x['ids']", "rest[0]", "mask", "more['z']", "TABLE", "self.mean", "self.blocks[0].weight"}
    assert set(sources()) == {*names, "self.heads['a,b'].weight"}
    run(dynamic_sources=",".join(sources()))
    assert all(sizes.is_dynamic for sizes in sources().values())


@pytest.mark.parametrize("decorate", [lambda f: f, torch.no_grad()])
def test_closures_have_their_names(decorate):
    captured = torch.ones(4)
    lw.compile(decorate(lambda x: x * captured))(torch.ones(4))
    assert set(sources()) == {"x", "captured"}


@pytest.mark.parametrize(
    ("option", "dynamic"),
    [
        ("x", {"x": (None, None)}),
        ("x:0, y", {"x": (None, 4), "y": (None,)}),
        ("x:-1,self.lin", {"x": (2, None)}),
        ("L['x']:0,L['x']:1", {"x": (None, None)}),
        (r"L\['[xz]{1,2}'\]:0", {"x": (None, 4)}),
        ("L['self']._modules['lin']._parameters['bias']", {"self.lin.bias": (None,)}),
        (r"L\['self'\]\._modules", {"self.lin.weight": (None, None), "self.lin.bias": (None,)}),
        ("self.*.weight:1", {"self.lin.weight": (4, None)}),
        ("L,self.shif", {}),
    ],
)
def test_spellings(option, dynamic):
    lw.compile(Projection(), dynamic_sources=option, dynamic=False)(torch.ones(2, 4), y=torch.ones(4))
    assert {name: sizes.size for name, sizes in sources().items() if sizes.is_dynamic} == dynamic


@slow_with_inductor
def test_sources_are_dynamic_from_the_start_in_every_piece(device):
    fast = lw.compile(broken, dynamic=False)
    with lw.options(dynamic_sources="x,L['y']"), lw.counters.expect(graphs=2):
        for n in (1, 2, 3):
            assert_close(
                fast(torch.ones(n, device=device), torch.ones(n + 1, device=device)),
                broken(torch.ones(n, device=device), torch.ones(n + 1, device=device)),
            )


def test_a_list_stands_for_its_items():
    fast = lw.compile(lambda xs: torch.cat(xs), dynamic_sources=["xs"])
    with lw.counters.expect(graphs=1):
        assert [len(fast([torch.ones(n), torch.ones(2 * n)])) for n in (2, 3)] == [6, 9]


def test_a_bad_pattern():
    with pytest.raises(ValueError, match=re.escape("regular expressions, not '(x'")):
        lw.compile(double, dynamic_sources="y,(x")(torch.ones(2))
