"""Keeps a test run apart from the user's settings and caches."""

import os
import sys
import tempfile
import traceback

import pytest
import torch

import lampwork as lw
from lampwork.dispatch import archive
from lampwork.frontend.dynamo import records
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from tests.accelerator.mode import accelerator, machine, pytest_generate_tests  # noqa: F401 (fixtures and a hook)
from tests.engines import device, engine  # noqa: F401 (fixtures)
from tests.redis_server import RedisServer

pytest.register_assert_rewrite("tests.agreement")

# These may be set on purpose, to run the whole suite under another compiler or instruction set.
INHERITED = {"LAMPWORK_CC", "LAMPWORK_CPU_TARGET"}


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="Dynamo believes in every test that there is a GPU")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # an xdist worker inherits all this, and so shares the run's compiled kernels

    folder = tempfile.TemporaryDirectory(prefix="lampwork-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)

    for name in [name for name in os.environ if name.startswith("LAMPWORK_") and name not in INHERITED]:
        environment.delenv(name)
    environment.setenv("LAMPWORK_CACHE_DIR", f"{folder.name}/lampwork")
    environment.setenv("TORCHINDUCTOR_CACHE_DIR", f"{folder.name}/inductor")
    environment.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or it builds and runs a probe for each instruction set
    if config.getoption("numprocesses", default=None):
        environment.setenv("OMP_WAIT_POLICY", "PASSIVE")  # a spinning pool would take the other worker's core


def pytest_runtest_logfinish():
    """After a fault on the GPU every later call in the process fails, so the worker leaves and xdist starts another."""
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """Shared, so a test that stops or pauses a server starts a `RedisServer` of its own."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    """An empty database. `redis_server.client(redis_url)` looks into it."""
    return redis_server.fresh_url()


@pytest.fixture(autouse=True)
def _fresh_start():
    lw.reset()
    torch.manual_seed(0)


@pytest.fixture(params=[one.name for one in runnable_instruction_sets()])
def each_target(request):
    with lw.options(cpu_target=request.param):
        yield request.param


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """The working folder. Its name has a space and a letter outside ASCII."""
    (folder := tmp_path / "mes modèles").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(autouse=True)
def _own_buckets(request, monkeypatch):
    """Tests share what the C compiler has built, but none loads the graphs of another."""
    make_key = archive.make_key
    monkeypatch.setattr(archive, "make_key", lambda *parts: make_key(*parts, request.node.nodeid))


@pytest.fixture(autouse=True)
def _hooks_do_not_fail(monkeypatch):
    """An error in one of our hooks into Dynamo would pass for a graph break, and the answer would still be right."""
    faults, untraceable = [], records.Untraceable.__init__

    def note(error, *args, **keywords):
        untraceable(error, *args, **keywords)
        cause = sys.exc_info()[1]
        if cause is not None and "Unsupported" not in type(cause).__name__:
            *_, last = traceback.extract_tb(cause.__traceback__)
            if "lampwork/frontend/" in last.filename and not last.line.startswith("raise "):
                faults.append("".join(traceback.format_exception(cause)[-4:]))

    monkeypatch.setattr(records.Untraceable, "__init__", note)
    yield
    assert not faults, faults[0]


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def packaged(tmp_path):
    """Exports for this CPU alone, and loads."""

    def export_and_load(model, *args, **keywords):
        target = runnable_instruction_sets()[0].name
        return lw.load(lw.export(model, *args, path=tmp_path / "model.lwp", targets=[target], **keywords))

    return export_and_load
