"""A warning names the true cause, though redis-py raises one kind of exception for most of them."""

import socket
import subprocess

import pytest

from lampwork.store import budget
from lampwork.store import connection as link
from lampwork.store.connection import Connection
from tests.redis_server import RedisServer, free_port
from tests.store.helpers import one_warning
from tests.store.test_redis_faults import imitation


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not turn another fault into a timeout."""
    monkeypatch.setattr(link, "PROBE_SECONDS", 60)
    monkeypatch.setattr(budget, "LONGEST_WAIT_SECONDS", 60)
    monkeypatch.setattr(budget, "TOTAL_SECONDS", 60)


def certificate(folder, name, address="127.0.0.1"):
    """Signed by itself, in one file with its key."""
    path = folder / f"{name}.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{address}", "-keyout", "-", "-out", "-"]
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return path


def tls_server(folder, own, *, checks_clients=False):
    port = free_port()
    files = ["--tls-cert-file", own, "--tls-key-file", own, "--tls-ca-cert-file", own]
    server = RedisServer(folder, "--tls-port", port, *files, "--tls-auth-clients", "yes" if checks_clients else "no")
    return server, f"rediss://127.0.0.1:{port}"


def fault_of(url):
    fault = Connection(url).probe()
    assert "127.0.0" not in (fault or "")
    return fault


def test_a_certificate_that_is_not_trusted(tmp_path):
    server, url = tls_server(tmp_path, own := certificate(tmp_path, "server"))
    with server:
        assert fault_of(f"{url}?ssl_ca_certs={own}") is None
        with one_warning("TLS certificate that no trusted authority has signed"):
            assert Connection(url).ask(lambda client: client.ping()) is None


def test_a_certificate_for_another_host(tmp_path):
    server, url = tls_server(tmp_path, own := certificate(tmp_path, "server", address="127.0.0.2"))
    with server:
        assert "is for another host" in fault_of(f"{url}?ssl_ca_certs={own}&ssl_check_hostname=true")


def test_a_client_certificate_that_is_missing_or_not_trusted(tmp_path):
    server, url = tls_server(tmp_path, own := certificate(tmp_path, "server"), checks_clients=True)
    url += f"?ssl_ca_certs={own}"
    with server:
        assert fault_of(f"{url}&ssl_certfile={own}") is None
        assert "client certificate" in fault_of(url)
        assert "client certificate" in fault_of(f"{url}&ssl_certfile={certificate(tmp_path, 'stranger')}")


@pytest.mark.parametrize("option", ["ssl_ca_certs", "ssl_certfile"])
def test_a_file_that_is_missing_or_not_a_certificate(option, tmp_path):
    server, url = tls_server(tmp_path, certificate(tmp_path, "server"))
    url += f"?{option}={(path := tmp_path / 'given.pem')}"
    with server:
        assert "file in its URL is missing" in fault_of(url)
        path.write_text("no certificate")
        assert "file in its URL is not valid" in fault_of(url)


def test_tls_on_one_side_only(tmp_path):
    def answer_plainly(connection):
        while connection.recv(65536):
            connection.sendall(b"-ERR unknown command\r\n")

    server, url = tls_server(tmp_path, certificate(tmp_path, "server"))
    with server:
        assert "may need TLS" in fault_of(url.replace("rediss:", "redis:"))
    with imitation(answer_plainly) as url:
        assert "does not speak TLS" in fault_of(url.replace("redis:", "rediss:"))


def test_a_password_that_is_wrong_missing_or_not_wanted(tmp_path, redis_server):
    with RedisServer(tmp_path, "--requirepass", "right") as server:
        assert "does not accept the user name and password" in fault_of(f"redis://:wrong@127.0.0.1:{server.port}")
        assert "needs a password" in fault_of(f"redis://127.0.0.1:{server.port}")
    assert "needs no password" in fault_of(f"redis://:any@127.0.0.1:{redis_server.port}")


def test_a_database_that_is_not_there(redis_server):
    assert "no database of that number" in fault_of(f"redis://127.0.0.1:{redis_server.port}/99999")


def test_too_many_clients(tmp_path):
    with RedisServer(tmp_path, "--maxclients", 1) as server, server.client(url := server.fresh_url()) as first:
        first.ping()
        assert "too many clients" in fault_of(url)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("LOADING Redis is loading the dataset in memory", "is still loading"),
        ("ERR max number of clients reached", "has too many clients"),
        ("DENIED Redis is running in protected mode because protected mode is enabled", "is in protected mode"),
    ],
)
def test_a_server_that_refuses_every_command(reply, fault):
    def refuse(connection):
        while request := connection.recv(65536):
            connection.sendall(f"-{reply}\r\n".encode() * request.count(b"*"))

    with imitation(refuse) as url:
        assert fault in fault_of(url)


def test_a_name_that_cannot_be_resolved(monkeypatch):
    def fail(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    assert "cannot be resolved" in fault_of(f"redis://localhost:{free_port()}")
