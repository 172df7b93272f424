"""The `cc` extra: machines with no compiler, and packages for an older glibc."""

import re
import sys
import zipfile

import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork.support import config
from lampwork.targets.cpu import toolchain
from tests.packaging.zips import ONE_TARGET

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it builds for glibc")
X = torch.randn(5, 8)


def model():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).requires_grad_(False)


def newest_glibc(package):
    with zipfile.ZipFile(package) as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".so"))
    return max(map(int, re.findall(rb"GLIBC_2\.(\d+)", code)))


def test_a_package_for_an_old_glibc_asks_for_nothing_newer(tmp_path):
    package = lw.export(net := model(), (X,), path=tmp_path / "old.lwp", targets=ONE_TARGET, glibc="2.17")
    assert newest_glibc(package) <= 17
    torch.testing.assert_close(lw.load(package)(X), net(X))


def test_zig_compiles_where_there_is_no_other_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "ziglang" in toolchain.find_compiler(config.resolve(cc=None)).command[0]
    torch.testing.assert_close(lw.compile(net := model(), strict=True, cc=None)(X), net(X))


@pytest.mark.parametrize("options", [{}, {"glibc": "2.28"}])
def test_without_the_extra_the_error_names_it(options, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(lw.ToolchainError, match=re.escape("lampwork[cc]")):
        lw.export(model(), (X,), path=tmp_path / "model.lwp", cc=None, **options)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"targets": ["avx2", "neon"]}, "one architecture"), ({"glibc": 2.3}, "as text"), ({"glibc": "2.12"}, "2.17")],
)
def test_a_system_that_cannot_be_is_refused(options, error, tmp_path):
    with pytest.raises(ValueError, match=error):
        lw.export(model(), (X,), path=tmp_path / "model.lwp", **options)
