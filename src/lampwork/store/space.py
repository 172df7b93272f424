"""What the disk cache holds, and keeping that under its limit.

`<root>/v1/usage` has a running total of the entries' sizes, so the cache is walked only when a write would take that
total past the limit. The total may be too high, which brings the next walk forward, and each walk corrects it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lampwork.store.keys import KEY

ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.(so|o|ref|entry)")
KINDS = {".o": "objects", ".ref": "objects", ".so": "libraries", ".entry": "buckets"}
FILL_AFTER_EVICTION = 0.9
"""The rest is room for the next writes, which then need no walk."""


@dataclass(frozen=True)
class StoredFile:
    path: Path
    size: int
    last_used: int


def files_under_key(folder: Path) -> list[StoredFile]:
    """Our files in one key's folder, the most recently used first."""
    found = []
    for child in _children(folder):
        with contextlib.suppress(OSError):  # evicted meanwhile
            if ENTRY_NAME.fullmatch(child.name) and child.is_file(follow_symlinks=False):
                status = child.stat()
                found.append(StoredFile(Path(child.path), status.st_size, status.st_mtime_ns))
    return sorted(found, key=lambda file: file.last_used, reverse=True)


def all_files(area: Path) -> Iterator[StoredFile]:
    for child in _children(area):
        if KEY.fullmatch(child.name) and child.is_dir(follow_symlinks=False):
            yield from files_under_key(Path(child.path))


def make_room(area: Path, size: int, limit: int) -> None:
    """Counts `size` more bytes, first evicting what they would not fit beside. The caller holds the write lock."""
    total = _recorded_total(area)
    if total is None or total + size > limit:
        files = sorted(all_files(area), key=lambda file: file.last_used)
        total = sum(file.size for file in files)
        if total + size > limit:
            for file in files:
                if total + size <= limit * FILL_AFTER_EVICTION:
                    break
                total -= file.size if evict(file) else 0
    (area / "usage").write_text(f"{total + size}\n")


def evict(file: StoredFile) -> bool:
    """Whether it is gone. Its folder goes too, if that is now empty, so the caller holds the write lock."""
    try:
        file.path.unlink(missing_ok=True)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        file.path.parent.rmdir()
    return True


def forget_total(area: Path) -> None:
    (area / "usage").unlink(missing_ok=True)


def _recorded_total(area: Path) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.fullmatch(rb"(\d{1,20})\n", (area / "usage").read_bytes()):  # no newline: it was cut short
            return int(match[1])
    return None


def _children(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as children:
            return list(children)
    except OSError:
        return []
