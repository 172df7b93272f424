"""The disk cache.

    <root>/v1/<key>/<checksum>.so     an entry (also .o, .ref, .entry); its name is a hash of its key and its content
    <root>/v1/locks/<key>             there while that key is being built
    <root>/v1/locks/write             held for each write and eviction

Since the checksum is the name, one rename publishes both, and a reader needs no lock. A file's modification time is
when it was last used.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lampwork.store import space
from lampwork.store.faults import warn_once, warn_unwritable
from lampwork.store.files import WRITER_PATIENCE_SECONDS, file_lock, make_folder, write_by_rename
from lampwork.store.keys import checked_key, checksum
from lampwork.store.scratch import private_copy, scratch_folder
from lampwork.support.config import Options

FORMAT = "v1"

_unwritable: dict[Path, OSError] = {}


def open_store(options: Options) -> DiskStore:
    """The cache that `options` ask for. With `cache=False` it lasts as long as the process."""
    return DiskStore(options.cache_dir, options.cache_limit) if options.cache else _temporary_store()


@dataclass(frozen=True)
class DiskStore:
    root: Path
    limit: int = sys.maxsize
    temporary: bool = False
    """A store that belongs to this process. Nothing is evicted from it."""

    def get_or_build(self, key: str, build: Callable[[Path], Path]) -> Path:
        """The `.so` or `.o` kept under `key`. If there is none, `build` makes it in the empty folder that it is given.

        Of the threads and processes that ask at once, one builds and the others wait for it. The path is that of this
        process's own copy, which stays until exit whatever happens to the cache.
        """
        if found := self._find(key):
            return found
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.locked(key))
            except OSError as error:
                return self._fall_back(error).get_or_build(key, build)
            if found := self._find(key):
                return found
            workspace = tempfile.TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True)
            product = build(Path(stack.enter_context(workspace)))
            content = product.read_bytes()
            try:
                path = self.write(key, content, product.suffix)
            except OSError as error:
                return self._fall_back(error).get_or_build(key, lambda _: product)
            return self._hand_out(path, content) if path else _temporary_store().get_or_build(key, lambda _: product)

    def refer(self, keys: Iterable[str], target: str) -> None:
        """Has each of `keys` lead to what is kept under `target`."""
        with contextlib.suppress(OSError):  # whoever wrote the target has warned
            for key in keys:
                self.write(key, target.encode(), ".ref", keep=1)

    def follow(self, key: str) -> Path | None:
        """What `key` leads to, if both are still there."""
        for path, target in self.read(key, ".ref"):
            mark_used(path)
            return self._find(target.decode())
        return None

    def read(self, key: str, *suffixes: str) -> Iterator[tuple[Path, bytes]]:
        """The intact files under `key`, the most recently used first. Those that are damaged are removed."""
        for file in space.files_under_key(self._folder(key)):
            if file.path.suffix not in suffixes:
                continue
            try:
                content = file.path.read_bytes()
            except OSError:  # evicted meanwhile
                continue
            if file.path.stem == checksum(key, content):
                yield file.path, content
                continue
            with contextlib.suppress(OSError):
                file.path.unlink()
            warn_once(
                ("damaged", self.root),
                f"the cache entry {file.path} is damaged; it will be made again, as will any other that is",
            )

    def write(self, key: str, content: bytes, suffix: str, keep: int | None = None) -> Path | None:
        """Adds a file under `key`, and leaves at most `keep` there. None if it is larger than the whole cache."""
        if suffix not in space.KINDS:
            raise ValueError(f"the cache keeps only {', '.join(space.KINDS)} files, not {suffix!r}")
        path = self._folder(key) / (checksum(key, content) + suffix)
        fits = len(content) <= self.limit
        self._check_writable()
        with self._writing():
            space.make_room(self._area, len(content) if fits else 0, self.limit)
            if not fits:
                return None
            path.parent.mkdir(exist_ok=True)
            write_by_rename(path, content, self._area / ".partial")  # no fsync: what a power cut cuts short is noticed
            mark_used(path)
            if keep:
                for file in space.files_under_key(path.parent)[keep:]:
                    space.evict(file)
        return path

    @contextlib.contextmanager
    def locked(self, key: str, patience: float = -1) -> Iterator[None]:
        """Keeps others from making what belongs under `key`. It saves work, and nothing's integrity rests on it."""
        self._check_writable()
        path = self._lock_path(checked_key(key))
        with file_lock(path, patience):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()  # or there would be one for every key that was ever built

    def give_up_writing(self, error: OSError) -> None:
        _unwritable.setdefault(self.root, error)
        warn_unwritable(self.root, error)

    def files(self) -> list[space.StoredFile]:
        return list(space.all_files(self._area))

    def clear(self) -> None:
        if self._area.is_dir():
            with self._writing():
                space.forget_total(self._area)
                (self._area / ".partial").unlink(missing_ok=True)
                for file in self.files():
                    if not space.evict(file):
                        raise OSError(f"cannot remove {file.path}")

    @property
    def _area(self) -> Path:
        return self.root / FORMAT

    def _folder(self, key: str) -> Path:
        return self._area / checked_key(key)

    def _lock_path(self, name: str) -> Path:
        make_folder(self.root, self._area / "locks")
        return self._area / "locks" / name

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return file_lock(self._lock_path("write"), WRITER_PATIENCE_SECONDS)

    def _find(self, key: str) -> Path | None:
        for path, content in self.read(key, ".so", ".o"):
            mark_used(path)
            return self._hand_out(path, content)
        return None

    def _hand_out(self, path: Path, content: bytes) -> Path:
        if not self.temporary:
            with contextlib.suppress(OSError):  # with no room for a copy, the entry itself is the best there is
                return private_copy(path.name, content)
        return path

    def _check_writable(self) -> None:
        if self.root in _unwritable:
            raise OSError(*_unwritable[self.root].args)

    def _fall_back(self, error: OSError) -> DiskStore:
        if self.temporary:
            raise error
        self.give_up_writing(error)
        return _temporary_store()


def mark_used(path: Path) -> bool:
    """Whether the file is still there."""
    now = time.time_ns()  # the file system's own clock is too coarse to order uses
    try:
        os.utime(path, ns=(now, now))
    except OSError:
        return os.path.lexists(path)
    return True


def _temporary_store() -> DiskStore:
    return DiskStore(scratch_folder() / "store", temporary=True)
