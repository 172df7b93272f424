import pytest

from lampwork.support import config


@pytest.fixture(autouse=True)
def eager_backend(monkeypatch):
    """These tests are about capture and dispatch, so graphs run in torch unless a test asks otherwise."""
    monkeypatch.setenv("LAMPWORK_BACKEND", "eager")


@pytest.fixture(scope="session")
def interpreter_in_c():
    from lampwork.dispatch.entries.interpreter import Extension

    extension = Extension()
    extension.build(config.resolve())
    return extension


@pytest.fixture(params=["python", "c"])
def each_interpreter(request, monkeypatch, interpreter_in_c):
    """Runs a test under each of the two walks."""
    from lampwork.dispatch.entries import interpreter

    if request.param == "c" and interpreter_in_c.obstacle == interpreter.NO_HEADERS:
        pytest.skip(interpreter.NO_HEADERS)
    assert request.param == "python" or interpreter_in_c.module, interpreter_in_c.obstacle
    extension = interpreter.Extension()
    extension.module = interpreter_in_c.module if request.param == "c" else None
    monkeypatch.setattr(interpreter, "extension", extension)
