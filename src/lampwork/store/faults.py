"""Tells the user of each fault once."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from pathlib import Path

_reported: dict[Hashable, object] = {}


class CacheWarning(UserWarning):
    """The cache is damaged, cannot be written or cannot be reached. This costs time, never correctness."""


def warn_once(fault: Hashable, message: str) -> None:
    claim = object()
    if _reported.setdefault(fault, claim) is claim:  # atomic, and no lock for a fork to catch held
        warnings.warn(message, CacheWarning, stacklevel=2)


def warn_unwritable(root: Path, error: OSError) -> None:
    warn_once(
        ("unwritable", root),
        f"cannot write to the cache at {root} ({error.strerror or error}), so what this process compiles and learns "
        "will not be kept there. Set LAMPWORK_CACHE_DIR to a writable folder, or LAMPWORK_CACHE=0",
    )
