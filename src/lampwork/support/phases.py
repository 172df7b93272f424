"""Where the time of compiling goes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from lampwork.support import progress


class _Running(NamedTuple):
    name: str
    totals: dict[str, float]


_running: ContextVar[_Running | None] = ContextVar("lampwork_phase", default=None)


@contextlib.contextmanager
def phase(name: str, totals: dict[str, float] | None = None) -> Iterator[None]:
    """Adds the block's seconds to `totals`, or to those of the phase around it, which is not charged for them."""
    outer = _running.get()
    if totals is None:
        totals = outer.totals if outer else {}
    totals.setdefault(name, 0.0)
    line = progress.current.get()
    token, start = _running.set(_Running(name, totals)), time.perf_counter()
    try:
        with line.naming(name) if line else contextlib.nullcontext():
            yield
    finally:
        seconds = time.perf_counter() - start
        _running.reset(token)
        totals[name] += seconds
        if outer:
            outer.totals[outer.name] -= seconds


def format_phases(totals: dict[str, float]) -> str:
    """The longest first, without those that took no time to speak of."""
    longest = sorted(totals.items(), key=lambda item: -item[1])
    parts = ", ".join(f"{name} {seconds:.2f}" for name, seconds in longest if seconds >= 0.005)
    return f"{sum(totals.values()):.2f} s" + (f" ({parts})" if parts else "")
