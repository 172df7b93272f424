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
    from lampwork.config import Options
    from lampwork.store.fleet import RemoteShelf

SUFFIX = ".entry"
CAPACITY = 64
TRACER_PATIENCE_SECONDS = 300.0
"""After this a process traces for itself: the one it waits for may be stopped, or waiting for it."""

_held: set[tuple[int, Path, str]] = set()


@dataclass(frozen=True)
class Item:
    content: bytes = field(repr=False)
    path: Path | None = None
    """None if it came from Redis."""


def open_shelf(options: Options, key: str) -> Shelf:
    """Touches neither the disk nor the network."""
    remote = None
    if options.remote and options.remote_secret:
        from lampwork.store.fleet import RemoteShelf

        remote = RemoteShelf(options.remote, options.remote_secret, key, CAPACITY)
    return Shelf(open_store(options), checked_key(key), remote)


@dataclass(frozen=True)
class Shelf:
    """No fault of the disk or of Redis raises an exception here."""

    disk: DiskStore
    key: str
    remote: RemoteShelf | None = None

    def items(self) -> Iterator[Item]:
        """The disk's, the most recently used first. Redis is asked only when those have run out."""
        on_disk = set()
        for path, content in self.disk.read(self.key, SUFFIX):
            on_disk.add(path.stem)
            yield Item(content, path)
        if self.remote:
            yield from map(Item, self.remote.contents(skip=on_disk))

    def used(self, item: Item) -> None:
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
