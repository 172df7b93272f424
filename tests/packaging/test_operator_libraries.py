"""Packages that carry a library of operators in C++."""

import json
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import lampwork as lw
from tests.packaging.zips import ONE_TARGET, manifest_of, members_of, with_manifest

RUN_TWICE = """
import sys, torch, lampwork as lw
package, *loaded_first = sys.argv[1:]
assert not hasattr(torch.ops.carried, "running_sum")
for library in loaded_first:
    torch.ops.load_library(library)
print([lw.load(package)(torch.arange(size).float()).tolist() for size in (5, 9)])
"""


def model(x):
    summed = torch.ops.carried.running_sum(x * 2, 1.0)
    torch.ops.carried.add_index(summed)
    return torch.ops.carried.running_sum(summed) - 1


def export(function, path, **options):
    return lw.export(function, (torch.ones(4),), path=path, targets=ONE_TARGET, **options)


@pytest.fixture(scope="session")
def package(library, loaded_library):
    """The file that it was made from is gone."""
    with loaded_library() as original:
        return export(model, library.with_name("model.lwp"), dynamic_shapes=[{0: Dim("n")}], op_libraries=[original])


def run_in_a_new_process(*arguments):
    done = subprocess.run([sys.executable, "-c", RUN_TWICE, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [model(torch.arange(size).float()).tolist() for size in (5, 9)]


def test_a_new_process_needs_only_the_package(package):
    run_in_a_new_process(package)


def test_a_new_process_may_have_loaded_the_library_from_elsewhere(package, library):
    run_in_a_new_process(package, library)


def test_the_exporting_process_loads_its_package(package):
    x = torch.arange(14.0)[::2]
    assert lw.load(package)(x).tolist() == model(x).tolist()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_same_operators_compile(package, dynamic):
    compiled = lw.compile(model, fullgraph=True, dynamic=dynamic)
    for x in (torch.arange(5.0), torch.arange(9.0)):
        assert compiled(x).tolist() == model(x).tolist()


def test_the_package_holds_the_library_and_names_its_torch(package, library):
    needs = manifest_of(package)["torch"]
    assert needs["version"] == torch.__version__
    assert [members_of(package)[name] for name in needs["operator_libraries"]] == [library.read_bytes()]


def test_another_version_of_torch_is_refused(package, tmp_path):
    path = with_manifest(package, tmp_path / "old.lwp", torch=manifest_of(package)["torch"] | {"version": "2.0.1"})
    with pytest.raises(lw.PackageError, match="bind it to torch 2.0.1") as caught:
        lw.load(path)
    assert torch.__version__ in str(caught.value)


def test_a_library_that_is_missing_or_is_none_fails_the_export(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.so"):
        export(torch.sin, tmp_path / "model.lwp", op_libraries=[tmp_path / "absent.so"])
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(OSError, match="text.so"):
        export(torch.sin, tmp_path / "model.lwp", op_libraries=[tmp_path / "text.so"])
    assert not (tmp_path / "model.lwp").exists()
