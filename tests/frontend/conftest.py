import pytest

import lampwork as lw


@pytest.fixture(autouse=True)
def eager_backend(monkeypatch):
    """These tests are about capture and dispatch, so graphs run in torch unless a test asks otherwise."""
    monkeypatch.setenv("LAMPWORK_BACKEND", "eager")


@pytest.fixture(scope="session")
def walk_in_c():
    from lampwork.driver.walk import Helper

    helper = Helper()
    helper.build(lw.config.resolve())
    return helper


@pytest.fixture(params=["python", "c"])
def each_walk(request, monkeypatch, walk_in_c):
    """Runs a test under each of the two walks."""
    from lampwork.driver import walk

    if request.param == "c" and walk_in_c.obstacle == walk.NO_HEADERS:
        pytest.skip(walk.NO_HEADERS)
    assert request.param == "python" or walk_in_c.module, walk_in_c.obstacle
    helper = walk.Helper()
    helper.module = walk_in_c.module if request.param == "c" else None
    monkeypatch.setattr(walk, "helper", helper)
