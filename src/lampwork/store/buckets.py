"""Compiled entries: several under one key, on the disk and in Redis."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lampwork.store.disk import DiskStore, mark_used, open_store
from lampwork.store.keys import checked_key

if TYPE_CHECKING:
    from lampwork.store.fleet import RemoteBucket
    from lampwork.support.config import Options

SUFFIX = ".entry"
CAPACITY = 64
TRACER_PATIENCE_SECONDS = 300.0
"""After this a process traces for itself: the one it waits for may be stopped, or waiting for it."""

_held: set[tuple[int, Path, str]] = set()


@dataclass(frozen=True)
class StoredEntry:
    content: bytes = field(repr=False)
    path: Path | None = None
    """Its file, or None if it came from Redis."""


def open_bucket(options: Options, key: str) -> Bucket:
    """Touches neither the disk nor the network."""
    remote = None
    if options.remote and options.remote_secret:
        from lampwork.store.fleet import RemoteBucket

        remote = RemoteBucket(options.remote, options.remote_secret, key, CAPACITY)
    return Bucket(open_store(options), checked_key(key), remote)


@dataclass(frozen=True)
class Bucket:
    """No fault of the disk or of Redis raises an exception here."""

    disk: DiskStore
    key: str
    remote: RemoteBucket | None = None

    def items(self) -> Iterator[StoredEntry]:
        """The disk's, the most recently used first. Redis is asked only when those have run out."""
        on_disk = set()
        for path, content in self.disk.read(self.key, SUFFIX):
            on_disk.add(path.stem)
            yield StoredEntry(content, path)
        if self.remote:
            yield from map(StoredEntry, self.remote.contents(skip=on_disk))

    def used(self, item: StoredEntry) -> None:
        if item.path is None or not mark_used(item.path):
            self._write(item.content)
        if item.path is None and self.remote:
            self.remote.used(item.content)

    def put(self, content: bytes) -> None:
        self._write(content)
        if self.remote:
            self.remote.put(content)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Excludes other threads and processes on this cache, if the cache can be written. It nests."""
        claim = (threading.get_ident(), self.disk.root, self.key)
        with contextlib.ExitStack() as stack:
            if claim not in _held:
                with contextlib.suppress(OSError):
                    stack.enter_context(self.disk.locked(self.key, TRACER_PATIENCE_SECONDS))
                _held.add(claim)
                stack.callback(_held.discard, claim)
            yield

    def _write(self, content: bytes) -> None:
        try:
            self.disk.write(self.key, content, SUFFIX, keep=CAPACITY)
        except OSError as error:
            self.disk.give_up_writing(error)


os.register_at_fork(after_in_child=_held.clear)
