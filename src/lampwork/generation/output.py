"""From a reply's tokens to its text, a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Output:
    """It holds back part of a character, and text that may turn out to begin a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self._window: list[int] = []
        """A token's text depends on the one before, so this has the last that gave text, and all since."""
        self._known, self._known_text, self._held = 0, 0, ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        return self._release(is_final=False)

    def finish(self) -> str:
        return "" if self.has_stopped else self._release(is_final=True)

    def _release(self, is_final: bool) -> str:
        new = self._decode(self._window)[self._known_text :]
        pending = self._held + (new if is_final else new.rstrip(_INCOMPLETE))
        if found := [place for stop in self._stops if (place := pending.find(stop)) >= 0]:
            self.has_stopped = True
            return pending[: min(found)]
        if is_final:
            return pending
        if not new or new.endswith(_INCOMPLETE):
            return ""
        self._window = self._window[self._known :]
        self._known, self._known_text = len(self._window), len(self._decode(self._window))
        if not self._stops:
            return pending
        starts = range(max(len(pending) - max(map(len, self._stops)), 0), len(pending))
        safe = next((n for n in starts if any(stop.startswith(pending[n:]) for stop in self._stops)), len(pending))
        self._held = pending[safe:]
        return pending[:safe]
