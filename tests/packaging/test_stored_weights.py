"""What format 2 adds: quantized weights as their bytes, and no room for weights that are unread or zero."""

import copy
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from tests.packaging import c_caller
from tests.packaging.stored import Quantized
from tests.packaging.zips import WEIGHTS, members_of
from tests.quantization.models import Decoder, Pictures, calls, error

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def stored_bytes(package):
    return len(members_of(package.path)[WEIGHTS])


class WithTorch(Decoder):
    def forward(self, ids):
        return super().forward(ids) * torch.special.i0(ids[..., None] * 0.0)


@pytest.mark.parametrize(
    ("kind", "format", "way"),
    [
        (Decoder, "int4", "option"),
        (Decoder, "int8", "in place"),
        (Pictures, "int8", "calibrated"),
        (WithTorch, "int4", "calibrated"),
    ],
)
def test_it_stores_the_bytes_and_takes_new_floats(kind, format, way, packaged):
    model, other, x = kind(), kind(), kind.example()
    floats = sum(one.nbytes for one in model.parameters())
    options = {"quantize": format, "calibration": calls(model) if way == "calibrated" else None}
    if way == "in place":
        model, options = lw.quantize(model, format, calls(model)), {}
    package = packaged(model, (x,), **options)
    assert stored_bytes(package) < floats * (0.25 if format == "int4" else 0.38)
    assert error(package(x), lw.compile(model, **options)(x)) < 2e-3

    package.load_weights(other.state_dict())
    assert error(package(x), other(x)) < (0.1 if format == "int4" else 0.02)


def test_bytes_load_only_in_their_own_format(packaged):
    model, x = Quantized(), Quantized.example()
    package, other = packaged(model, (x,), quantize="int8"), lw.quantize(Quantized(phase=1), "int8")
    package.load_weights(other.state_dict())
    assert_close(before := package(x), lw.compile(other)(x))

    foreign = other.state_dict()["layer.weight"].clone()
    foreign[8] = 2
    for wrong, message in [(foreign, "in another format"), (torch.ones(128, 64), r"floats of the shape \(64, 128\)")]:
        with pytest.raises(ValueError, match=message):
            package.load_weights({"layer.bias": torch.ones(64), "layer.weight": wrong})
    assert package(x).equal(before)


def test_new_floats_need_no_torch(packaged, bare_python):
    package = packaged(Quantized(), (Quantized.example(),), quantize="int4")
    script = """
        import json, sys, numpy as np, lampwork as lw
        model = lw.load(sys.argv[1])
        squares = np.square(np.arange(8192, dtype=np.float32)).astype(np.float64)
        model.load_weights({"layer.weight": np.sin(squares + 1).astype(np.float16).reshape(64, 128)})
        print(json.dumps(model(np.ones((2, 128), np.float32)).tolist()))
    """
    assert error(torch.tensor(bare_python(script, package.path)), Quantized(phase=1)(torch.ones(2, 128))) < 0.1


def test_a_computed_weight_is_quantized_as_the_package_loads(packaged):
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), torch.randn(3, 64)
    package = packaged(model, (x,), quantize="int8")
    assert 1e-3 < error(package(x), model(x)) < 0.02
    model.parametrizations.weight.original0.mul_(3)
    package.load_weights({"parametrizations.weight.original0": model.parametrizations.weight.original0})
    assert 1e-3 < error(package(x), model(x)) < 0.02


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.unread, self.first, self.second = nn.Linear(300, 300), *(nn.Buffer(torch.zeros(5000)) for _ in range(2))
        self.negative = nn.Buffer(-torch.zeros(2000))

    def forward(self, x):
        self.first += x
        return self.first + self.second, 1 / self.negative


def test_unread_weights_and_zeros_take_no_room(packaged, tmp_path):
    model, x = Sparse(), torch.rand(5000)
    package = packaged(copy.deepcopy(model), (x,))
    assert stored_bytes(package) < 9000
    with c_caller.running(c_caller.build(c_caller.CALLER, package.path, tmp_path, ["gcc", "-O1"])) as c:
        c.open(package.path)
        for _ in range(2):
            assert_close(package(x), expected := model(x))
            np.testing.assert_array_equal(c.call(x.numpy().copy(), outputs=2)[0], expected[0])
    assert_close(lw.load(package.path)(x)[0], x)

    model.second += 5
    package.load_weights(model.state_dict())
    assert_close(package(x), model(x))
    with pytest.raises(ValueError, match=r"unread.weight must be float32 \(300, 300\)"):
        package.load_weights({"unread.weight": torch.ones(3)})


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="they hold code for that")
@pytest.mark.parametrize("version", [1, 2])
def test_stored_packages_open_in_python_and_in_todays_loader(version, packaged, tmp_path):
    path, x = HERE / f"version_{version}_quantized.lwp", Quantized.example()
    package = lw.load(path)
    result = package(x)
    assert 0 < error(result, Quantized()(x)) < 0.02
    package.load_weights(Quantized(phase=1).state_dict())
    assert 0 < error(package(x), Quantized(phase=1)(x)) < 0.02

    today = packaged(torch.sin, (x,)).path
    with c_caller.running(c_caller.build(c_caller.CALLER, today, tmp_path, ["gcc", "-O1"])) as c:
        c.open(path)
        np.testing.assert_array_equal(c.call(x.numpy().copy(), outputs=1)[0], result)
