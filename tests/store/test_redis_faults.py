import contextlib
import itertools
import logging
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lampwork.store import budget, faults, open_bucket, remote_document
from lampwork.store import connection as link
from lampwork.store.connection import connection_to
from tests.redis_server import RedisServer
from tests.store.helpers import append, contents, one_warning


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    monkeypatch.setattr(faults, "_reported", {})
    monkeypatch.setattr(link, "_links", {})


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def pointed_at(options, url):
    return replace(options, remote=url, remote_secret=b"secret")


def work_without_redis(options, key):
    bucket, document = open_bucket(options, key), remote_document(options, key)
    bucket.put(b"program")
    assert (contents(bucket), document.read(), document.update(append(b"a"))) == ([b"program"], None, False)


def eventually(condition):
    for _ in range(2000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@contextlib.contextmanager
def imitation(serve):
    """The URL of a server that calls `serve(connection)` for each client."""

    def quietly(function, *arguments):
        def run():
            with contextlib.suppress(OSError):
                function(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def accept():
        while True:
            connections.append(listener.accept()[0])
            quietly(serve, connections[-1])

    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        quietly(accept)
        yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
    for connection in connections:
        connection.close()


def never_answer(connection):
    while connection.recv(65536):
        pass


def trickle(connection):
    connection.recv(65536)
    for byte in itertools.chain([b"$100000\r\n"], itertools.repeat(b"x")):
        connection.sendall(byte)
        time.sleep(0.02)


def test_a_server_that_is_down_is_used_once_it_is_up(server, options, key):
    options = pointed_at(options, server.fresh_url())
    server.stop()
    with one_warning("cannot be reached"):
        for _ in range(5):
            work_without_redis(options, key)
    server.start()
    assert remote_document(options, key).update(append(b"a"))


def test_a_restart_between_requests_goes_unnoticed(server, options, key):
    document = remote_document(pointed_at(options, server.fresh_url()), key)
    assert document.update(append(b"lost"))
    server.stop()
    server.start()
    assert document.update(append(b"new"))
    assert document.read() == b"new"


@pytest.mark.parametrize("cure", ["resumed", "restarted"])
def test_a_stopped_server_costs_one_wait_and_is_used_again(server, options, key, cure):
    options = pointed_at(options, server.fresh_url())
    with one_warning("does not answer"), server.paused():
        for _ in range(5):
            work_without_redis(options, key)
        assert connection_to(options.remote).budget.spent == pytest.approx(budget.LONGEST_WAIT_SECONDS)
        if cure == "restarted":
            server.stop()
            server.start()
    assert eventually(lambda: remote_document(options, key).update(append(b"a")))


@pytest.mark.parametrize("serve", [never_answer, trickle])
def test_a_hanging_server_costs_many_threads_under_two_seconds(options, key, serve):
    with imitation(serve) as url, one_warning("does not answer"), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: work_without_redis(pointed_at(options, url), key), range(24)))
        assert budget.LONGEST_WAIT_SECONDS <= connection_to(url).budget.spent + 1e-6 < 2


def test_a_long_hang_is_watched_in_the_background(server, options, key, monkeypatch):
    monkeypatch.setattr(budget, "LONGEST_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(link, "SOCKET_SECONDS", 0.2)
    options = pointed_at(options, server.fresh_url())
    with one_warning("does not answer"), server.paused():
        for _ in range(8):
            work_without_redis(options, key)
            time.sleep(0.1)
        assert connection_to(options.remote).budget.spent == pytest.approx(0.1)
    assert eventually(lambda: remote_document(options, key).update(append(b"a")))


def test_slow_replies_use_up_the_budget(redis_url):
    def slowly(client):
        time.sleep(0.2)
        return client.ping()

    with one_warning("does not answer"):
        answers = [connection_to(redis_url).ask(slowly) for _ in range(50)]
    assert 1 <= answers.count(True) <= 7
    assert connection_to(redis_url).budget.spent <= budget.TOTAL_SECONDS + 1e-6 < 2


def test_a_server_that_is_not_redis_is_one_warning(options, key):
    def answer_as_http(connection):
        while connection.recv(65536):
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with imitation(answer_as_http) as url, one_warning("cannot be used"):
        work_without_redis(pointed_at(options, url), key)


def test_a_server_that_is_full_is_still_read(server, options, key):
    url = server.fresh_url()
    document = remote_document(pointed_at(options, url), key)
    document.update(append(b"before"))
    server.client(url).config_set("maxmemory", 1)
    with one_warning("out of memory"):
        assert not document.update(append(b"after"))
    assert document.read() == b"before"


def test_a_missing_client_is_one_warning_that_names_the_extra(options, key, redis_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with one_warning(r"lampwork\[redis\]"):
        work_without_redis(pointed_at(options, redis_url), key)


def test_a_password_may_be_percent_encoded(tmp_path, options, key):
    with RedisServer(tmp_path, "--requirepass", "p@ss/word") as server:
        url = f"redis://:p%40ss%2Fword@127.0.0.1:{server.port}?decode_responses=1"
        document = remote_document(pointed_at(options, url), key)
        assert document.update(append(b"a"))
        assert document.read() == b"a"


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:hunter2@{server}",
        "redis://hunter2@{server}",
        "redis://{server}?username=user&password=hunter2",
        "redis://{server}?hunter2=hunter2",
        "redis://{server}?db=hunter2",
        "redis://:hunter2/hunter2@{server}",
        "redis://:hunter2#hunter2@{server}",
        "redis://:hunter2?hunter2@{server}",
        "redis://{server}/hunter2@{server}",
        "redis://:[hunter2]@{server}",
        "redis://:hunter2\N{ACCOUNT OF}@{server}",
        "redis://:hunter2\udc80@{server}",
        "redis://127.0.0.1:hunter2",
        "redis://:hunter2@",
    ],
)
def test_a_password_is_never_shown(url, redis_server, options, key, capfd, monkeypatch):
    logger = logging.getLogger("redis")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
    monkeypatch.setattr(logger, "level", logging.DEBUG)
    options = replace(options, remote=url.format(server=f"127.0.0.1:{redis_server.port}"), remote_secret=b"hunter2")
    with pytest.raises(faults.CacheWarning) as raised:  # as under `-W error`, whose traceback shows any cause
        remote_document(options, key).read()
    work_without_redis(options, key)
    shown = [raised.value, raised.value.__context__, raised.value.__cause__, *capfd.readouterr()]
    shown += [options, open_bucket(options, key), remote_document(options, key), connection_to(options.remote)]
    assert "hunter2" not in repr(shown)
