"""The disk cache.

    <root>/v1/<key>/<checksum>.so     the entry; its name is a hash of its key and its content
    <root>/v1/<key>/.lock             held while it is built

Since the checksum is the name, one rename publishes both, and a reader needs no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lampwork.store.scratch import scratch_folder

if TYPE_CHECKING:
    from lampwork.config import Options

FORMAT = "v1"
LOCK_POLL_SECONDS = 0.01

_unwritable: dict[Path, OSError] = {}


class CacheWarning(UserWarning):
    """The cache is damaged or cannot be written. This costs time, never correctness."""


def make_key(*parts: object) -> str:
    """A key that depends on all of `parts`, which are JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def open_store(options: Options) -> DiskStore:
    """The cache that `options` ask for. With `cache=False` it lasts as long as the process."""
    return DiskStore(options.cache_dir) if options.cache else _temporary_store()


@dataclass(frozen=True)
class DiskStore:
    root: Path

    def get_or_build(self, key: str, build: Callable[[Path], Path]) -> Path:
        """The file kept under `key`. If there is none, `build` makes it in the empty folder that it is given.

        Of the threads and processes that ask at once, one builds and the others wait for it.
        """
        if entry := self._find(key):
            return entry
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._locked(key))
            except OSError as error:
                return self._fall_back(error).get_or_build(key, build)
            if entry := self._find(key):
                return entry
            self._discard_remains(key)
            workspace = tempfile.TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True)
            product = build(Path(stack.enter_context(workspace)))
            try:
                return self._publish(key, product)
            except OSError as error:
                return self._fall_back(error).get_or_build(key, lambda _: product)

    def _folder(self, key: str) -> Path:
        return self.root / FORMAT / key

    def _entries(self, key: str) -> list[Path]:
        try:
            return [path for path in self._folder(key).iterdir() if not path.name.startswith(".")]
        except OSError:
            return []

    def _find(self, key: str) -> Path | None:
        for path in self._entries(key):
            with contextlib.suppress(OSError):
                if path.stem == _checksum(key, path.read_bytes()):
                    return path
        return None

    @contextlib.contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        import filelock  # slow to import, and a hit does without it

        if self.root in _unwritable:
            raise OSError(*_unwritable[self.root].args)
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is kept here gets executed
        self._folder(key).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder(key) / ".lock").acquire(poll_interval=LOCK_POLL_SECONDS):
            yield

    def _discard_remains(self, key: str) -> None:
        for path in self._entries(key):
            warnings.warn(f"the cache entry {path} is damaged; building it again", CacheWarning, stacklevel=1)
            with contextlib.suppress(OSError):
                path.unlink()

    def _publish(self, key: str, product: Path) -> Path:
        # No fsync: what a power cut truncates fails its checksum. A killed writer's partial file is overwritten.
        content = product.read_bytes()
        partial = self._folder(key) / ".partial"
        try:
            partial.unlink(missing_ok=True)
            partial.write_bytes(content)
            return partial.replace(partial.with_name(_checksum(key, content) + product.suffix))
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise

    def _fall_back(self, error: OSError) -> DiskStore:
        temporary = _temporary_store()
        if self == temporary:
            raise error
        if _unwritable.setdefault(self.root, error) is error:
            warnings.warn(
                f"cannot write to the cache at {self.root} ({error.strerror or error}), so compiled code will not "
                "outlive this process. Set LAMPWORK_CACHE_DIR to a writable folder, or LAMPWORK_CACHE=0",
                CacheWarning,
                stacklevel=1,
            )
        return temporary


def _temporary_store() -> DiskStore:
    return DiskStore(scratch_folder() / "store")


def _checksum(key: str, content: bytes) -> str:
    return hashlib.sha256(os.fsencode(key) + content).hexdigest()
