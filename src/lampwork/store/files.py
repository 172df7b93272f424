"""Locking and writing files beside other processes."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

LOCK_POLL_SECONDS = 0.01
Change: TypeAlias = Callable[[bytes | None], bytes | None]

WRITER_PATIENCE_SECONDS = 60.0
"""How long to wait for a lock that is held only to write a file. A process that holds it longer is stopped."""


def make_folder(root: Path, folder: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is kept here gets executed
    folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def file_lock(path: Path, patience: float = -1) -> Iterator[None]:
    """Excludes other threads and processes. Raises `OSError` if it cannot be had, or not within `patience` seconds."""
    import filelock  # slow to import, and a hit does without it

    with filelock.FileLock(path).acquire(timeout=patience, poll_interval=LOCK_POLL_SECONDS):
        yield


def write_by_rename(path: Path, content: bytes, partial: Path, *, durable: bool = False) -> None:
    """Nobody else may be writing `partial`. What a killed writer left there is overwritten."""
    try:
        partial.unlink(missing_ok=True)
        partial.write_bytes(content)
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def unused_path(stem: str, suffix: str, *other_suffixes: str) -> Path:
    """A path in the current folder for a file that the user did not name. It is free under the other suffixes too."""
    stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    free = next(one for one in stems if not any(os.path.lexists(one + end) for end in (suffix, *other_suffixes)))
    return Path(free + suffix)
