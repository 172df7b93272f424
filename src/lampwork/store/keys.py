"""The names that things are kept under."""

from __future__ import annotations

import hashlib
import json
import re

KEY = re.compile(r"[0-9a-f]{40}")


def make_key(*parts: object) -> str:
    """A key that depends on all of `parts`, which are JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def checked_key(key: str) -> str:
    """Keys become parts of paths, so other text is refused."""
    if not KEY.fullmatch(key):
        raise ValueError(f"{key!r} is not a key from make_key")
    return key


def checksum(key: str, content: bytes) -> str:
    return hashlib.sha256(key.encode() + content).hexdigest()
