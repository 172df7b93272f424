"""A line on the terminal that says what a long compile is doing. It is erased when the compile ends."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_UPDATES = 0.25
_PAUSE_SECONDS = 0.5
_ERASE = "\r\x1b[K"

current: ContextVar[Line | None] = ContextVar("lampwork_progress", default=None)


class Line:
    start = end = -math.inf
    """Those of the latest. A compile that follows another at once, as the pieces of a call do, keeps its clock."""

    def __init__(self, subject: str) -> None:
        self._subject = "".join(filter(str.isprintable, subject))[:40]
        self._phase = "starting"
        self.done = threading.Event()

    @contextlib.contextmanager
    def naming(self, phase: str) -> Iterator[None]:
        outer, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase = outer

    def show(self) -> None:
        now, text = time.monotonic(), ""
        Line.start = start = Line.start if now - Line.end < _PAUSE_SECONDS else now
        wait = max(start + QUIET_SECONDS - now, _SECONDS_BETWEEN_UPDATES)
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone
            while not self.done.wait(wait):
                text = f"Compiling {self._subject}: {self._phase}, {time.monotonic() - start:.0f} s"
                _write(_ERASE + text)
                wait = _SECONDS_BETWEEN_UPDATES
            _write(_ERASE if text else "")
        Line.end = time.monotonic()


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()


@contextlib.contextmanager
def showing(subject: str) -> Iterator[None]:
    if current.get() or not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return
    with _in_force(line := Line(subject)):
        (thread := threading.Thread(target=line.show, name="lampwork-progress", daemon=True)).start()
        try:
            yield
        finally:
            line.done.set()
            thread.join()


def hidden() -> contextlib.AbstractContextManager[None]:
    """For a caller that shows progress of its own."""
    return _in_force(Line(""))


@contextlib.contextmanager
def _in_force(line: Line) -> Iterator[None]:
    token = current.set(line)
    try:
        yield
    finally:
        current.reset(token)
