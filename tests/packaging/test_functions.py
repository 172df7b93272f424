"""Packages with several functions, and sessions."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from tests.packaging import c_caller, stored
from tests.packaging.zips import ONE_TARGET, manifest_of

HERE = Path(__file__).parent
X = torch.ones(2, 4)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(4, 3), nn.Buffer(torch.full((4,), 10.0))
        self.history = nn.Buffer(torch.zeros(2048))

    def encode(self, x):
        return self.layer(x)

    def step(self, x):
        self.total += x.sum(0)
        self.history[:4] += 1
        return self.total.clone()

    def peek(self, x):
        return self.total.sqrt().square().round() + x


def export(model, path, **options):
    functions = {name: (getattr(model, name), (X,)) for name in ("encode", "step", "peek")}
    shapes = {"encode": ({0: torch.export.Dim("rows")},)}
    return lw.export(functions, path=path, dynamic_shapes=shapes, targets=ONE_TARGET, **options)


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    model = Tally()
    return model, export(model, tmp_path_factory.mktemp("functions") / "tally.lwp", freeze=True)


def test_functions_share_one_set_of_weights(tally):
    model, path = tally
    package = lw.load(path)
    assert_close(package.encode(x := torch.randn(5, 4)), model.encode(x))
    assert list(package.functions) == ["encode", "step", "peek"]
    assert manifest_of(path)["weight_names"].keys() == model.state_dict().keys()
    with pytest.raises(TypeError, match="encode, step, peek"):
        package(X)


def test_a_frozen_function_sees_what_another_writes(tally):
    package = lw.load(tally[1])
    assert [package.peek(X)[0, 0], package.step(X)[0], package.peek(X)[0, 0]] == [11, 12, 13]


def test_sessions_own_their_state(tally):
    package = lw.load(tally[1])
    package.step(X)
    first, second = package.session(), package.session()
    assert [first.step(X)[0], first.step(X)[0], second.step(X)[0]] == [12, 14, 12]
    fork = first.fork()
    first.reset()
    assert [first.step(X)[0], fork.step(X)[0], package.step(X)[0]] == [12, 16, 14]


def test_new_weights_reach_every_session(tally):
    package = lw.load(tally[1])
    early = package.session()
    package.load_weights({"layer.weight": torch.ones(3, 4), "layer.bias": torch.zeros(3), "total": torch.zeros(4)})
    assert_close(early.encode(X), torch.full((2, 3), 4.0))
    assert [early.step(X)[0], package.step(X)[0], package.session().step(X)[0]] == [12, 2, 2]


def test_sessions_in_c(tally, tmp_path):
    subprocess.run([c_caller.build(HERE / "sessions.c", tally[1], tmp_path, c_caller.SANITISED), tally[1]], check=True)


def test_programs_of_one_model_and_of_two(tmp_path):
    class Twice(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.weight = inner.weight

        def forward(self, x):
            return 2 * x @ self.weight.T + 0 * torch.rand(())

    first, second = nn.Linear(4, 3), nn.Linear(4, 3)
    models = {"first": first, "second": second, "twice": Twice(first)}
    programs = {name: torch.export.export(model, (X,)) for name, model in models.items()}
    with pytest.warns(lw.PerformanceWarning, match="need torch"):
        package = lw.load(lw.export(programs, path=tmp_path / "three.lwp", targets=ONE_TARGET))
    package.load_weights({"weight": first.weight.data.add_(1), "second.bias": second.bias.data.add_(1)})
    for name, model in models.items():
        assert_close(package.session().functions[name](X), model(X))


def test_a_weight_that_is_read_as_bytes_and_as_floats(tmp_path):
    model, x = nn.Linear(128, 64, bias=False), torch.randn(2, 128)
    functions = {"apply": (model, (x,)), "again": (model, (x[:1],)), "norm": (lambda x: x + model.weight[0], (x,))}
    path = lw.export(functions, path=tmp_path / "forms.lwp", targets=ONE_TARGET, quantize="int8")
    assert manifest_of(path)["forms"] == {"weight": ["weight in norm"]}
    package = lw.load(path)
    package.load_weights({"weight": model.weight.data.normal_()})
    assert_close(package.norm(x), x + model.weight[0])
    assert 0 < (package.apply(x) - model(x)).norm() / model(x).norm() < 0.03


def test_a_package_of_one_function_has_sessions_and_an_older_one_says_why_not(tmp_path):
    model = Tally()
    package = lw.load(path := lw.export(model.step, (X,), path=tmp_path / "one.lwp", targets=ONE_TARGET))
    assert [package(X)[0], package.fork()(X)[0], package.session()(X)[0], manifest_of(path)["format"]] == [
        12,
        14,
        12,
        2,
    ]
    if manifest_of(old := HERE / "version_1_native.lwp")["platform"] == manifest_of(path)["platform"]:
        with pytest.raises(lw.PackageError, match="export it again"):
            lw.load(old).session()


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ({"reset": (torch.sin, (X,))}, {}, "'reset' cannot name"),
        ({"a b": (torch.sin, (X,))}, {}, "'a b' cannot name"),
        ({}, {}, "with their examples"),
        ({"sine": (torch.sin, (X,))}, {"dynamic_shapes": {"x": {}}}, "by the functions' names"),
        ({"sine": (torch.sin, (X,))}, {"quantize": "int8", "keep_float": "x"}, "lw.quantize"),
    ],
)
def test_bad_requests(functions, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        lw.export(functions, path=tmp_path / "bad.lwp", **options)


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="it was built for x86-64 Linux")
def test_a_stored_package_of_version_3_opens():
    model, session, x = stored.Counter(), lw.load(HERE / "version_3_functions.lwp").session(), stored.example(2)[0]
    assert_close([session.add(x), session.fork().share(x)], [model.add(x), model.share(x)])
