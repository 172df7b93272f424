"""Measuring and emptying a cache folder."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

from lampwork.store.disk import DiskStore
from lampwork.store.documents import document_files
from lampwork.store.space import KINDS


@dataclass(frozen=True)
class Usage:
    files: int
    bytes: int


def cache_usage(root: Path) -> dict[str, Usage]:
    """What there is of `objects`, `libraries`, `buckets` and `profiles`. The last do not count towards the limit."""
    sizes: dict[str, list[int]] = {kind: [] for kind in (*KINDS.values(), "profiles")}
    for file in DiskStore(root).files():
        sizes[KINDS[file.path.suffix]].append(file.size)
    for path in document_files(root):
        with contextlib.suppress(OSError):
            sizes["profiles"].append(path.stat().st_size)
    return {kind: Usage(len(each), sum(each)) for kind, each in sizes.items()}


def clear_cache(root: Path, *, profiles: bool = False) -> None:
    """Removes compiled code, and `profiles` if asked. Safe beside running processes. Raises `OSError` if it cannot."""
    DiskStore(root).clear()
    for path in document_files(root) if profiles else ():
        path.unlink(missing_ok=True)
