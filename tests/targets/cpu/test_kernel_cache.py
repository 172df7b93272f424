"""What spares a cold start the C compiler: kernels that are cached one by one, and those built with the wheel."""

import pytest
import torch
from torch.testing import assert_close

import lampwork as lw
from lampwork.targets.cpu import c_files, prebuilt, toolchain
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.targets.cpu.target import CpuTarget

X = torch.randn(3, 11)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The text of each file that the C compiler is given."""
    texts, compile_file = [], toolchain._Build._compile

    def noting(build, source, folder):
        if build.store.root.is_relative_to(tmp_path):  # another test's may still be running
            texts.append(source.read_text())
        return compile_file(build, source, folder)

    monkeypatch.setattr(toolchain._Build, "_compile", noting)
    monkeypatch.setattr(CpuTarget, "warm_up", lambda *_: None)
    return texts


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_kernel_is_compiled_once_whatever_its_program_line_or_cores(compiled, monkeypatch, tmp_path, cc):
    def new_kernels(function):
        compiled.clear()
        assert_close(lw.compile(function, cache_dir=tmp_path, cc=cc)(X), function(X))
        return sum(text.count("__attribute__((weak)) void kernel_") for text in compiled)

    assert new_kernels(lambda x: (x.sin(), x.sort().values)) > 1
    assert new_kernels(lambda x: (x.t().cos(), x.sin())) == 1
    monkeypatch.setattr(toolchain, "usable_cores", lambda: 7)
    assert new_kernels(lambda y: (y.t().cos(), y.sin())) == 0
    assert compiled == []
    assert new_kernels(lambda x: x.sin()) == 0  # its batch also has a kernel that needs sort.c


def test_an_object_from_the_wheel_is_used_until_its_source_changes(compiled, monkeypatch, tmp_path):
    def sort_was_compiled(cache):
        compiled.clear()
        assert_close(lw.compile(lambda x: x.sort().values, cache_dir=tmp_path / cache)(X), X.sort().values)
        return source.read_text() in compiled

    (source,) = c_files.SORT
    monkeypatch.setattr(prebuilt, "_SOURCES", {source: None})
    monkeypatch.setattr(prebuilt, "PACKAGE", tmp_path)
    prebuilt.build(tmp_path, ["cc"], [choose_instruction_set("auto")])
    assert not sort_was_compiled("first")
    monkeypatch.setattr(prebuilt, "_headers", lambda: "edited")
    assert sort_was_compiled("second")
