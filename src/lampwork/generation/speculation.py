"""Guesses the next tokens by finding the latest ones earlier in the sequence. One step then checks several."""

from __future__ import annotations

_MATCH = 3
_FEWEST, _MOST = 2, 11


class Lookup:
    """A wrong guess costs a little time, so guesses grow longer only while they are right."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed, self._length = _MATCH, _FEWEST

    def guess(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[end - _MATCH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        place = self._follows.get(tuple(tokens[-_MATCH:]))
        return [] if place is None else tokens[place : place + min(self._length, most)]

    def learn(self, right: int, guessed: int) -> None:
        self._length = min(2 * self._length + 1, _MOST) if right == guessed else max(right + 1, _FEWEST)
