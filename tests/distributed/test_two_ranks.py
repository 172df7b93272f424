"""Two ranks on gloo, which share the run's cache. The cases are in `ranks.py`."""

import json
import os
import socket
import subprocess
import sys

import filelock
import pytest

from tests.distributed.ranks import CASES


def launch(folder, root):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-m", *torchrun, "-m", "tests.distributed.ranks", folder]
    with (folder / "log").open("w") as log:
        subprocess.run(command, cwd=root, env=environment, stdout=log, stderr=log, check=False)


@pytest.fixture(scope="session")
def results(tmp_path_factory, pytestconfig):
    """One launch, however many workers pytest has."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "ranks"
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            launch(folder, pytestconfig.rootpath)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_on_both_ranks(name, results):
    outcomes = [json.loads(path.read_text()) for path in results.glob("*.json")]
    for outcome in outcomes:
        assert not outcome.get(name), outcome[name]
    assert sum(name in outcome for outcome in outcomes) == 2, f"the launch ended early; see {results / 'log'}"
