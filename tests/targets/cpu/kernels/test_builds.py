"""The kernels under clang, for an instruction set that this CPU may lack, and in a large team."""

import shutil

import pytest
import torch

from lampwork.support.config import Options
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import (
    instruction_sets_of_this_architecture,
    instruction_sets_to_build,
    runnable_instruction_sets,
)
from lampwork.targets.cpu.toolchain import build_library
from tests.targets.cpu.kernels import checks
from tests.targets.cpu.kernels.harness import SOURCES, STRICT, build, compiled, kernels_for


def check_each_form(kernels):
    for rows in (1, 16, 67, 200):
        checks.check_matmul(kernels, torch.randn(rows, 150), torch.randn(301, 150).T)
        checks.check_matmul(kernels, torch.randn(rows, 150).bfloat16(), torch.randn(150, 301).bfloat16())
    for weight, settings in [((64, 48, 3, 3), {}), ((20, 48, 3, 3), {"stride": 2}), ((48, 1, 5, 5), {"groups": 48})]:
        checks.check_convolution(kernels, torch.randn(2, 48, 27, 30), torch.randn(weight), padding=1, **settings)
    for queries in (1, 100):
        checks.check_attention(kernels, torch.randn(1, queries, 2, 40), *torch.randn(2, 1, 2100, 1, 40))


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_builds_them_without_warnings():
    target = runnable_instruction_sets()[0]
    build("vector_probe.c", target, "clang")
    check_each_form(kernels_for(target, "clang"))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_widest_target_builds_without_warnings_on_any_cpu(compiler):
    widest, options = instruction_sets_of_this_architecture()[0], Options(cc=compiler)
    compiled("vector_probe.c", widest, compiler)
    compiled("harness.c", widest, compiler, SOURCES)
    for source in sorted({*c_files.find("*.c")} - {*SOURCES}):
        build_library([], (*widest.flags, *STRICT), options, support=[source])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_zig_builds_every_kernel_for_an_old_system(name):
    target = next(one for one in instruction_sets_to_build([name], "auto", "2.17") if one.name == name)
    kernels = [source for source in c_files.find("*.c") if "kernels" in source.parts[-3:]]
    programs = [source for source in kernels if "lw_this_program" in source.read_text()]
    for program in programs:
        support = [program, *(one for one in kernels if one not in programs), *c_files.RUNTIME]
        library = build_library([], (*target.flags, *STRICT), Options(), support=support)
    assert library.read_bytes().startswith(b"\x7fELF")


def test_many_threads(kernels, monkeypatch):
    monkeypatch.setattr(checks, "RUNS", [(7, "start"), (16, "end")])
    check_each_form(kernels)
