"""Requests to Redis that never raise, never wait for long and never show the URL.

A socket's timeout bounds neither a name lookup nor a reply that trickles in, so each request runs in a thread that
the caller can walk away from. Messages quote nothing from the URL or from redis-py's exceptions: in a malformed URL,
any part may be the password.
"""

from __future__ import annotations

import contextlib
import os
import threading
import urllib.parse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from lampwork.store.budget import Budget
from lampwork.store.faults import warn_once
from lampwork.store.redis_errors import TOO_SLOW, describe

if TYPE_CHECKING:
    from redis import Redis

T = TypeVar("T")

SOCKET_SECONDS = 10.0
"""Ends a thread that nobody waits for."""
PROBE_SECONDS = 3.0

_links: dict[str, Connection] = {}
os.register_at_fork(after_in_child=_links.clear)  # a child has none of the threads, and must not share the sockets


def connection_to(url: str) -> Connection:
    return _links.get(url) or _links.setdefault(url, Connection(url))


class Connection:
    def __init__(self, url: str) -> None:
        self.budget = Budget()
        self._url = url
        self._client: Redis | None = None
        self._overdue: _Request[Any] | None = None
        self._lock = threading.Lock()

    def ask(self, question: Callable[[Redis], T]) -> T | None:
        """What `question` returns, or None after any fault. It may still run after that."""
        if (client := self._open()) is None or self._is_hanging(client):
            return None
        with self.budget.wait() as wait:
            if not wait.allowed:
                request = None
            elif (request := _Request(question, client)).ended.wait(wait.allowed):
                wait.answered = request.fault is None
        if request and wait.answered:
            return request.answer
        if request and request.fault:
            self.warn(request.fault)
        else:
            self._overdue = request
            self.warn(TOO_SLOW)
        return None

    def probe(self) -> str | None:
        """What is wrong with the server, if anything. It is asked afresh, and nobody is warned."""
        try:
            request = _Request(_ping, _make_client(self._url))
        except ImportError:
            return _NO_CLIENT
        except Exception:
            return f"the server {_BAD_URL}"
        fault = request.fault if request.ended.wait(PROBE_SECONDS) else TOO_SLOW
        return fault and f"the server {fault}"

    def warn(self, fault: str) -> None:
        warn_once(("redis", self._url), f"the Redis server in `remote` {fault}; going on without it while that lasts")

    def _open(self) -> Redis | None:
        try:
            import redis  # noqa: F401
        except ImportError:
            warn_once("redis-py", _NO_CLIENT)
            return None
        with self._lock, contextlib.suppress(Exception):
            self._client = self._client or _make_client(self._url)
        if self._client is None:
            self.warn(_BAD_URL)
        return self._client

    def _is_hanging(self, client: Redis) -> bool:
        """Once a request is overdue, nobody waits again until the server is seen to react."""
        with self._lock:
            if self._overdue and self._overdue.ended.is_set():
                self._overdue = _Request(_ping, client) if self._overdue.fault == TOO_SLOW else None
            return self._overdue is not None


class _Request(Generic[T]):
    def __init__(self, question: Callable[[Redis], T], client: Redis) -> None:
        self.answer: T | None = None
        self.fault: str | None = None
        self.ended = threading.Event()
        try:
            threading.Thread(target=self._run, args=(question, client), name="lampwork-redis", daemon=True).start()
        except RuntimeError:
            self.fault = "cannot be asked, as no thread can be started"
            self.ended.set()

    def _run(self, question: Callable[[Redis], T], client: Redis) -> None:
        try:
            self.answer = question(client)
        except Exception as error:
            self.fault = describe(error)
        finally:
            self.ended.set()


_NO_CLIENT = "`remote` is ignored, since it needs redis-py: pip install 'lampwork[redis]'"
_BAD_URL = (
    "has a URL that is not of the form redis[s]://[[user]:password@]host[:port][/database][?option=value], "
    "with any of @ / ? # [ ] % in a password percent-encoded"
)


def _ping(client: Redis) -> object:
    return client.ping()


def _make_client(url: str) -> Redis:
    """Does not connect."""
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.retry import Retry

    url.encode()  # a lone surrogate would otherwise fail only in the middle of logging in
    parts = urllib.parse.urlsplit(url)
    if not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        raise ValueError  # redis-py would pick a host: localhost, or a piece of the password
    settings = parse_url(url) | {  # type: ignore[no-untyped-call]
        "protocol": 2,
        "decode_responses": False,
        "socket_timeout": SOCKET_SECONDS,
        "socket_connect_timeout": SOCKET_SECONDS,
        "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # a pooled connection may predate a restart
    }
    pool = redis.ConnectionPool(**settings)
    pool.connection_class(**pool.connection_kwargs)  # raises for an unknown option
    return redis.Redis(connection_pool=pool)
