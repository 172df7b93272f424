"""Running totals of what the compiler has done."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class Counters:
    """Totals for the whole process, read as attributes."""

    traces: int
    """Graphs made by tracing Python."""
    graphs: int
    """Graphs taken into use."""
    pieces: int
    """Pieces of those graphs, the split operators among them."""
    capturable_pieces: int
    """The pieces, without the split operators."""
    piece_compilations: int
    """Pieces asked of the backend, before any cache or sharing."""
    captures: int
    """Recordings made, one for each capturable piece and size."""
    replays: int
    """Recordings played."""
    cc_runs: int
    """Runs of the C compiler."""
    fallback_ops: int
    """Built-in operators left to torch."""
    remote_profile_writes: int
    remote_profile_hits: int
    remote_profile_misses: int

    def __init__(self) -> None:
        self._lock = threading.Lock()
        for name in NAMES:
            setattr(self, name, 0)

    def add(self, name: str, n: int = 1) -> None:
        with self._lock:
            setattr(self, name, self._read(name) + n)

    @contextlib.contextmanager
    def expect(self, **growth: int) -> Iterator[None]:
        """Raises `AssertionError` unless the named counters grow by exactly this much inside the block."""
        before = {name: self._read(name) for name in growth}
        yield
        grown = {name: self._read(name) - before[name] for name in growth}
        wrong = [f"{name} grew by {grown[name]}, not {growth[name]}" for name in growth if grown[name] != growth[name]]
        if wrong:
            raise AssertionError("; ".join(wrong))

    def _read(self, name: str) -> int:
        if name not in NAMES:
            raise TypeError(f"unknown counter {name!r}; the counters are {', '.join(NAMES)}")
        return int(getattr(self, name))

    def __repr__(self) -> str:
        return f"Counters({', '.join(f'{name}={self._read(name)}' for name in NAMES)})"


NAMES = tuple(Counters.__annotations__)

counters = Counters()
