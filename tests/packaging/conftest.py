import contextlib
import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import lampwork as lw

TORCH = Path(torch.__file__).parent


@pytest.fixture(autouse=True)
def _fresh_start():
    lw.reset()
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """Runs a script as `pip install --no-deps lampwork numpy` would leave it: no torch, and nothing on the PATH."""
    site = tmp_path_factory.mktemp("site")
    (site / "lampwork").symlink_to(lw.__path__[0])
    for folder in Path(np.__path__[0]).parent.glob("numpy*"):
        (site / folder.name).symlink_to(folder)

    def run(script, *arguments):
        command = [sys.executable, "-S", "-c", textwrap.dedent(script), *map(str, arguments)]
        done = subprocess.run(command, env={"PYTHONPATH": str(site), "PATH": ""}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("operators") / "carried.so"
    source, linking = Path(__file__).with_name("operators.cpp"), [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{TORCH / 'include'}", source, *linking, "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.fixture(scope="session")
def loaded_library(library):
    """A copy of the library that this process has loaded. It is on disk only inside the block."""
    original = library.with_name("original.so")
    torch.ops.load_library(shutil.copy(library, original))
    torch.library.register_fake("carried::running_sum", lambda x, start=0.0: torch.empty_like(x))
    torch.library.register_fake("carried::add_index", lambda x: None)
    original.unlink()

    @contextlib.contextmanager
    def on_disk():
        yield shutil.copy(library, original)
        original.unlink()

    return on_disk
