"""What is declared, built and installed. `make test-slow` runs the slow ones."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

import lampwork as lw
from lampwork.support.pytorch.versions import TESTED

pytestmark = pytest.mark.usefixtures("own_folder")

ROOT = Path(__file__).parents[2]
PIP = "-m", "pip", "--quiet", "--disable-pip-version-check"


def test_the_declared_versions_of_torch_are_the_tested_ones():
    (declared,) = [one for one in metadata.requires("lampwork") if re.match(r"torch\b", one)]
    (least,), (past,) = (re.findall(rf"{sign}2\.(\d+)", declared) for sign in (">=", "<"))
    assert tuple(f"2.{minor}" for minor in range(int(least), int(past))) == TESTED
    (made,) = re.findall(r"^TESTED_TORCHES := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert tuple(version.rpartition(".")[0] for version in made.split()) == TESTED


@pytest.fixture
def checkout():
    shutil.copytree(ROOT / "src/lampwork", "copy/src/lampwork", ignore=shutil.ignore_patterns("__pycache__", "objects"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "copy")


@pytest.fixture
def wheel(checkout):
    subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", "--no-build-isolation", "./copy"], check=True)
    return next(Path().glob("*.whl")).absolute()


def test_the_wheel_has_every_file(wheel):
    files = {str(path.relative_to("copy/src")) for path in Path("copy/src/lampwork").rglob("*") if path.is_file()}
    assert {"lampwork/py.typed", "lampwork/targets/cpu/kernels/matmul/matmul.c"} <= files
    assert files - set(names := zipfile.ZipFile(wheel).namelist()) == set()
    assert any(name.startswith("lampwork/targets/cpu/objects/matmul-") for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_in_a_clean_environment(request, source):
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "clean"], check=True)
    for one in (f"torch=={metadata.version('torch').partition('+')[0]}", requirement):
        subprocess.run(["clean/bin/python", *PIP, "install", one], check=True)
    environment = os.environ | {"PYTHONPATH": "", "LAMPWORK_CACHE_DIR": "cache"}
    done = subprocess.run(["clean/bin/lampwork", "demo", "--json"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["cc_runs"] > 0


def command_in_the_readme(comment):
    (line,) = [
        one for one in (ROOT / "README.md").read_text().splitlines() if one.startswith("pip ") and comment in one
    ]
    return shlex.split(line, comments=True)[1:]


def clean_install(*arguments):
    """From a copy of the checkout, with no program on the path."""
    subprocess.run([sys.executable, "-m", "venv", "clean"], check=True)
    environment = os.environ | {"PYTHONPATH": "", "PATH": "", "LAMPWORK_CACHE_DIR": str(Path("cache").absolute())}
    subprocess.run([Path("clean/bin/python").absolute(), *PIP, *arguments], check=True, cwd="copy", env=environment)
    return environment


@pytest.mark.slow
def test_the_demo_runs_with_no_compiler(checkout):
    """The index of CPU builds may be out of reach, so this leaves it out and pins the version that is here."""
    *arguments, flag, _ = command_in_the_readme("no CUDA")
    assert flag == "--extra-index-url"
    environment = clean_install(*arguments, f"torch=={metadata.version('torch').partition('+')[0]}")
    done = subprocess.run(["clean/bin/lampwork", "demo", "--json"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["cc_runs"] > 0


@pytest.mark.slow
def test_a_package_runs_after_the_install_for_packages_alone(checkout):
    environment = clean_install(*command_in_the_readme("packages alone"))
    package = lw.export(torch.nn.ReLU(), (torch.ones(2),), path="relu.lwp")
    code = f"import lampwork, numpy; print(lampwork.load({package!r})(numpy.float32([-1, 2])))"
    assert subprocess.check_output(["clean/bin/python", "-c", code], env=environment, text=True) == "[0. 2.]\n"
    assert not list(Path("clean").rglob("torch/__init__.py"))
