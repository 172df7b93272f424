"""Buckets and documents in Redis.

lampwork:v1:profile:<key>             a document; it never expires
lampwork:v1:bucket:<key>               a list of checksums, the most recently used first
lampwork:v1:entry:<key>:<checksum>    a signature, then the content
"""

from __future__ import annotations

import functools
import hmac
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lampwork.store.connection import connection_to
from lampwork.store.faults import warn_once
from lampwork.store.files import Change
from lampwork.store.keys import checksum

if TYPE_CHECKING:
    from redis import Redis
    from redis.client import Pipeline


PREFIX = "lampwork:v1"
SIGNATURE_BYTES = 32
LIFETIME_SECONDS = 30 * 24 * 3600
"""Since its last use. Having one also lets a `volatile-lru` server evict programs and keep profiles."""
MERGE_ATTEMPTS = 1000


@dataclass(frozen=True)
class RemoteBucket:
    url: str = field(repr=False)
    secret: bytes = field(repr=False)
    key: str
    capacity: int

    def contents(self, skip: Container[str]) -> Iterator[bytes]:
        """What is validly signed, fetched one at a time. `skip` holds checksums."""
        for name in connection_to(self.url).ask(self._names) or ():
            if name in skip or not (signed := connection_to(self.url).ask(functools.partial(_get, self._entry(name)))):
                continue
            signature, content = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
            if hmac.compare_digest(signature, self._signature(content)):
                yield content
            else:
                warn_once(
                    ("signature", self.url),
                    "ignoring a program in Redis that has a bad signature: it is damaged, or was not written with "
                    "this `remote_secret`",
                )

    def put(self, content: bytes) -> None:
        name, signed = checksum(self.key, content), self._signature(content) + content
        connection_to(self.url).ask(lambda client: self._put_first(client, name, signed))

    def used(self, content: bytes) -> None:
        name = checksum(self.key, content)
        connection_to(self.url).ask(lambda client: self._put_first(client, name, None))

    @property
    def _index(self) -> str:
        return f"{PREFIX}:bucket:{self.key}"

    def _entry(self, name: str) -> str:
        return f"{PREFIX}:entry:{self.key}:{name}"

    def _signature(self, content: bytes) -> bytes:
        return hmac.digest(self.secret, f"{PREFIX}:entry:{self.key}:".encode() + content, "sha256")

    def _names(self, client: Redis) -> list[str]:
        return _decoded(client.lrange(self._index, 0, self.capacity - 1))

    def _put_first(self, client: Redis, name: str, signed: bytes | None) -> None:
        with client.pipeline() as transaction:
            if signed is None:
                transaction.expire(self._entry(name), LIFETIME_SECONDS)
            else:
                transaction.set(self._entry(name), signed, ex=LIFETIME_SECONDS)
            transaction.lrem(self._index, 0, name)
            transaction.lpush(self._index, name)
            transaction.expire(self._index, LIFETIME_SECONDS)
            transaction.lrange(self._index, self.capacity, -1)
            transaction.ltrim(self._index, 0, self.capacity - 1)
            *_, dropped, _ = transaction.execute()
        if dropped:
            client.delete(*map(self._entry, _decoded(dropped)))


@dataclass(frozen=True)
class RemoteDocument:
    url: str = field(repr=False)
    key: str

    def read(self) -> bytes | None:
        return connection_to(self.url).ask(functools.partial(_get, self._name))

    def update(self, change: Change) -> bool:
        # `change` runs between requests, so it runs in the caller's thread and is not charged to Redis.
        link = connection_to(self.url)
        for _ in range(MERGE_ATTEMPTS):
            found = link.ask(lambda client: [_get(self._name, client)])  # in a list, to tell absence from a fault
            if found is None or (changed := change(found[0])) is None:
                return False
            if (replaced := link.ask(functools.partial(self._replace, found[0], changed))) is not False:
                return bool(replaced)
        link.warn("has a profile that keeps changing")
        return False

    @property
    def _name(self) -> str:
        return f"{PREFIX}:profile:{self.key}"

    def _replace(self, expected: bytes | None, changed: bytes, client: Redis) -> bool:
        from redis import WatchError

        with client.pipeline() as transaction:
            try:
                transaction.watch(self._name)  # type: ignore[no-untyped-call]
                if _get(self._name, transaction) != expected:
                    return False
                transaction.multi()
                transaction.set(self._name, changed)
                transaction.execute()
            except WatchError:
                return False
        return True


def _get(name: str, client: Redis | Pipeline) -> bytes | None:
    value = client.get(name)
    return value if isinstance(value, bytes) else None


def _decoded(names: Any) -> list[str]:
    return [name.decode(errors="replace") for name in names]
