"""Batch sizes."""

from __future__ import annotations

from collections.abc import Iterable


def padded_size(n: int, sizes: Iterable[int]) -> int:
    """The least of `sizes` that is at least `n`, or else `n`."""
    return min((size for size in sizes if size >= n), default=n)
