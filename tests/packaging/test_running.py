"""Packages in other processes, in many threads, and across releases."""

import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from tests.packaging import stored
from tests.packaging.models import Counter, Pair

HERE = Path(__file__).parent


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 3))

    def forward(self, x):
        return Pair(self.layers(x), x.shape[0])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def test_without_torch(packaged, bare_python):
    model, x = Net(), torch.arange(64.0 * 300).view(300, 64).sin()
    package = packaged(model, (x[:5],), dynamic_shapes=({0: Dim("n")},))
    script = """
        import importlib.util, json, sys, numpy as np, lampwork as lw
        assert not importlib.util.find_spec("torch")
        x = np.sin(np.arange(64 * 300, dtype=np.float32)).reshape(300, 64)
        model = lw.load(sys.argv[1])
        model.load_weights({"layers.3.bias": np.ones(3, np.float32)})
        result = model(x.astype(">f4"))
        print(json.dumps([result["first"].tolist(), result["second"]]))
    """
    values, rows = bare_python(script, package.path)
    model.layers[3].bias.fill_(1)
    assert_close((torch.tensor(values), rows), tuple(model(x)), atol=1e-4, rtol=1e-4)


def test_a_package_that_needs_torch_says_so(packaged, bare_python):
    package = packaged(torch.special.i0, (torch.ones(2),))
    script = """
        import json, sys, lampwork as lw
        try:
            lw.load(sys.argv[1])
        except lw.PackageError as error:
            print(json.dumps(str(error)))
    """
    assert "needs torch, which is not installed, to run aten::i0" in bare_python(script, package.path)


def test_processes_share_the_weights(packaged, bare_python):
    package = packaged(Net(2048), (torch.ones(1, 2048),))
    package(torch.ones(1, 2048))
    script = """
        import json, re, sys, numpy as np, lampwork as lw
        model = lw.load(sys.argv[1])
        model(np.ones((1, 2048), np.float32))
        mapping = open("/proc/self/smaps").read().partition(sys.argv[1])[2].partition("VmFlags")[0]
        print(json.dumps({name: int(size) for name, size in re.findall(r"(\\w+): +(\\d+) kB", mapping)}))
    """
    kilobytes = bare_python(script, package.path)
    assert kilobytes["Shared_Clean"] + kilobytes["Shared_Dirty"] >= 2048 * 2048 * 4 / 1024
    assert kilobytes["Anonymous"] == 0


def test_threads_share_a_package(packaged):
    model = Net()
    package = packaged(model, (torch.ones(5, 64),), dynamic_shapes=({0: Dim("n")},))
    counter = packaged(Counter(), (torch.ones(2),))

    @torch.no_grad()
    def work(number):
        for turn in range(20):
            x = torch.randn(1 + number * turn, 64)
            assert_close(package(x), model(x))
            counter(torch.ones(2))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert counter(torch.zeros(2)).tolist() == [120, 120]


def test_it_keeps_running_when_its_file_is_replaced_or_deleted(packaged):
    model, x = Net(), torch.randn(2, 64)
    package, newer = packaged(model, (x,)), packaged(Net(), (x,))
    assert package.path == newer.path
    assert_close(package(x), model(x))
    package.path.unlink()
    assert_close(package(x), model(x))
    assert not torch.allclose(newer(x).first, model(x).first)


def test_equal_inputs_give_equal_bytes(tmp_path):
    script = """
        import sys, torch, lampwork as lw
        torch.manual_seed(0)
        model, sizes = torch.nn.TransformerEncoderLayer(16, 2, 32).eval(), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
        lw.export(model, (torch.ones(5, 3, 16),), path=sys.argv[1], dynamic_shapes=(sizes,), targets=sys.argv[2])
    """
    target = runnable_instruction_sets()[0].name
    paths = [tmp_path / f"{seed}.lwp" for seed in (1, 2)]
    for path in paths:
        command = [sys.executable, "-c", textwrap.dedent(script), path, target]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": path.stem}, check=True)
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="they hold code for that")
@pytest.mark.parametrize("name", stored.MODELS)
def test_version_1_packages_load(name):
    model, package = stored.MODELS[name](), lw.load(HERE / f"version_1_{name}.lwp")
    for rows in (3, 1):
        ours, eagers = stored.example(rows), stored.example(rows)
        assert_close((package(*ours), ours), (model(*eagers), eagers))
    with pytest.raises(ValueError, match="input total must have size 4"):
        package(ours[0], ours[1][:2])


@pytest.mark.slow
def test_a_package_of_over_4_gb(packaged):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.last = nn.Buffer(torch.zeros(4200, 1 << 18)), nn.Buffer(torch.rand(1))

        def forward(self, ids):
            return self.rows[ids, -3:] + self.last

    model, ids = Table(), torch.tensor([0, 4199])
    model.rows[-1] = 7
    package = packaged(model, (ids,))
    assert package.path.stat().st_size > 2**32
    assert_close(package(ids), model(ids))
