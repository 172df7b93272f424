"""Parses JSON from a package, and refuses quickly what is too large or too deep."""

from __future__ import annotations

import itertools
import json
from typing import Any

from lampwork.support.errors import PackageError

LARGEST_MANIFEST, DEEPEST_MANIFEST = 32 << 20, 100


def within_limits(text: bytes) -> bytes:
    if len(text) > LARGEST_MANIFEST:
        raise PackageError(f"a manifest may have {LARGEST_MANIFEST} bytes, and this has {len(text)}")
    unquoted = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = unquoted.translate(bytes.maketrans(b"[{]}", b"\2\2\0\0"), bytes(set(range(256)) - set(b"[{]}")))
    if any(depth > DEEPEST_MANIFEST for depth in itertools.accumulate(step - 1 for step in brackets)):
        raise PackageError(f"a manifest may be nested {DEEPEST_MANIFEST} deep, and this is deeper")
    return text


def parse_json(text: bytes) -> Any:
    return json.loads(within_limits(text))
