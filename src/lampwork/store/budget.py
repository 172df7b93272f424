"""The time that a faulty server may cost."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

TOTAL_SECONDS = 1.5  # the promise is two, and importing the client takes some of that
LONGEST_WAIT_SECONDS = 1.0  # less than the total, so that a server which hung once can be used again
PROMPT_SECONDS = 0.05


@dataclass(eq=False)
class Wait:
    start: float
    allowed: float
    answered: bool = False


class Budget:
    """Every wait is charged in full, unless it ends in a prompt answer. Time in which several wait counts once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.spent = 0.0
        self._clock = clock
        self._charged_until = clock()
        self._waits: list[Wait] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def wait(self) -> Iterator[Wait]:
        """The caller waits for no longer than `allowed`, and sets `answered` if it got what it waited for."""
        with self._lock:
            now = self._clock()
            pending = self._uncharged(self._waits[0].start, now) if self._waits else 0.0
            wait = Wait(now, allowed=max(0.0, min(LONGEST_WAIT_SECONDS, TOTAL_SECONDS - self.spent - pending)))
            self._waits.append(wait)
        try:
            yield wait
        finally:
            with self._lock:
                now = self._clock()
                if not wait.answered or now - wait.start > PROMPT_SECONDS:
                    # Beyond `allowed` it was this process that did not run.
                    end = min(now, wait.start + wait.allowed)
                    self.spent += self._uncharged(self._waits[0].start, end)
                    self._charged_until = max(self._charged_until, end)
                self._waits.remove(wait)

    def _uncharged(self, start: float, end: float) -> float:
        return max(0.0, end - max(start, self._charged_until))
