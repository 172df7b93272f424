"""A real redis-server on a free loopback port."""

import contextlib
import itertools
import shutil
import signal
import socket
import subprocess
import time

import pytest

DATABASES = 4096


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class RedisServer:
    """Runs inside a `with` block, and keeps nothing over a restart."""

    def __init__(self, folder, *arguments):
        self.folder, self.arguments = folder, arguments
        self.port = free_port()
        self.process = None
        self._databases = itertools.count(1)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def fresh_url(self):
        """The URL of an empty database that nobody else is given. Lampwork's time budget and warnings go by URL."""
        return f"redis://127.0.0.1:{self.port}/{next(self._databases)}"

    def client(self, url):
        import redis

        return redis.Redis.from_url(url)

    def start(self):
        if not (program := shutil.which("redis-server")):
            pytest.fail("these tests need redis-server; `make test` installs it, or says how to", pytrace=False)
        log = self.folder / "redis.log"
        log.write_text("")
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--databases", DATABASES, "--save", ""]
        settings += ["--dir", self.folder, "--logfile", log, *self.arguments]
        self.process = subprocess.Popen([program, *map(str, settings)], stdin=subprocess.DEVNULL)
        while "ready to accept connections" not in log.read_text().lower():
            if self.process.poll() is not None:
                pytest.fail(f"redis-server did not start:\n{log.read_text()}", pytrace=False)
            time.sleep(0.005)

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        """Connections are accepted, and nothing is answered."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
