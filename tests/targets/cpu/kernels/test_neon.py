"""A sample of the NEON path under qemu, and whole programs. `make test-slow` adds every other test of this folder."""

import dataclasses
import shlex
import subprocess
import zipfile
from ctypes import c_int64, c_void_p

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.toolchain import COMMON_FLAGS
from tests.packaging import c_caller
from tests.targets.cpu.kernels import checks, emulation
from tests.targets.cpu.kernels.emulation import COMPILERS, NEON, needs_tools
from tests.targets.cpu.kernels.harness import guarded, is_emulated, kernels_for
from tests.targets.cpu.kernels.test_builds import check_each_form
from tests.targets.cpu.kernels.test_vector import probes_for

pytestmark = pytest.mark.skipif(not is_emulated(NEON), reason="the other tests run it natively")
GCC = pytest.param(COMPILERS["gcc"], id="gcc", marks=needs_tools("gcc"))
CLANG = pytest.param(COMPILERS["clang"], id="clang", marks=[needs_tools("clang"), pytest.mark.slow])


@needs_tools("gcc")
def test_each_form_of_each_kernel(monkeypatch):
    emulation.lend_tensors(monkeypatch)
    monkeypatch.setattr(checks, "RUNS", [(3, "end")])
    kernels = kernels_for(NEON, COMPILERS["gcc"])
    check_each_form(kernels)
    checks.check_attention_gradients(kernels, *torch.randn(3, 1, 37, 2, 20).half(), torch.rand(37, 37) < 0.7)


@pytest.mark.slow
@needs_tools("gcc")
@pytest.mark.parametrize(("side", "shift"), [("start", -4), ("end", 4)])
def test_guard_pages_fault_under_emulation(monkeypatch, side, shift):
    emulation.lend_tensors(monkeypatch)
    x, y = guarded(-torch.ones(9), side), torch.zeros(9)
    absolute = probes_for(NEON, COMPILERS["gcc"]).probe_abs
    with pytest.raises(ChildProcessError, match="status -11"):
        absolute(c_void_p(x.data_ptr() + shift), c_void_p(y.data_ptr()), c_int64(9))
    absolute(c_void_p(x.data_ptr()), c_void_p(y.data_ptr()), c_int64(9))
    assert y.tolist() == [1] * 9


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [GCC, CLANG])
def test_the_baseline_loads_booleans_where_char_is_unsigned(compiler, monkeypatch):
    emulation.lend_tensors(monkeypatch)
    flags, x, y = torch.arange(9) % 3 == 1, torch.randn(9), torch.empty(9)
    where = probes_for(dataclasses.replace(NEON, flags=()), compiler).probe_where
    where(*(c_void_p(tensor.data_ptr()) for tensor in (flags, x, y)), c_int64(9))
    assert torch.equal(y, torch.where(flags, x, 0))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [GCC, CLANG])
def test_the_tile_spills_no_vector(compiler):
    command = [
        *shlex.split(compiler),
        *COMMON_FLAGS,
        *NEON.flags,
        *(f"-I{one}" for one in c_files.FOLDERS),
        "-S",
        "-o-",
        *c_files.find("tile_multiply.c"),
    ]
    stretches = subprocess.check_output(command, text=True).split("\n.L")  # from one label to the next
    loops = [stretch.partition("\tb")[0] for stretch in stretches]
    loops = [loop for loop in loops if loop.count("fmla") >= 64]
    assert len(loops) >= 6
    assert not [line for loop in loops for line in loop.splitlines() if "[sp" in line]


class Mixture(nn.Module):
    """Each tuned kernel, and generated loops over every type that has vectors, with lanes left over."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 18, 3, padding=1), nn.BatchNorm2d(18)
        self.heads, self.out = nn.Linear(18, 54), nn.Linear(18, 13)

    def forward(self, image, keep, levels):
        tokens = F.layer_norm(self.norm(self.stem(image)).relu().flatten(2).mT, [18])
        query, key, value = self.heads(tokens).unflatten(2, [3, 2, 9]).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, keep).transpose(1, 2).flatten(2)
        scores = F.gelu(self.out(mixed + tokens))
        halves = (image.half() * 3).float(), image.bfloat16().round().float(), torch.where(keep, levels, -0.5)
        return scores.softmax(-1), scores.sin().amax(1), image > 0, levels.sum(), (levels < 0).any(), *halves


@needs_tools("gcc")
def test_a_package_exported_here_and_called_from_c_agrees_with_eager(tmp_path):
    model = Mixture().eval().requires_grad_(False)
    inputs = torch.randn(2, 3, 9, 11), torch.rand(99, 99) < 0.7, torch.randint(-128, 128, [99], dtype=torch.int8)
    package, compiler = lw.export(model, inputs, path=tmp_path / "model.lwp", targets=["neon"]), COMPILERS["gcc"]
    with pytest.raises(lw.PackageError, match="it is for Linux on aarch64"):
        lw.load(package)
    assert "libraries/aarch64/neon/0.so" in zipfile.ZipFile(package).namelist()

    program, launcher = c_caller.build(c_caller.CALLER, package, tmp_path, shlex.split(compiler)), tmp_path / "launcher"
    launcher.write_text(f"#!/bin/sh\nexec {shlex.join([*emulation.QEMU, str(program)])}\n")
    launcher.chmod(0o755)
    expected = list(model(*inputs))
    with c_caller.running(launcher) as c:
        c.open(package, threads=2)
        results = c.call(*(one.numpy().copy() for one in inputs), outputs=len(expected))
    torch.testing.assert_close([torch.tensor(one) for one in results], expected)
