"""Which group runs next: the one that did last time, or else the next that the model declares."""

from __future__ import annotations


class Order:
    def __init__(self, groups: int, *, wraps: bool) -> None:
        """With `wraps`, the first group of a call follows the last of the one before."""
        self._followers: dict[int | None, int] = {group: group + 1 for group in range(groups - 1)}
        self._wraps = wraps
        self._first: int | None = None
        self.current: int | None = None

    def arrive(self, group: int) -> bool:
        """Returns whether it is another group than the last."""
        if group == self.current:
            return False
        self._followers[self.current], self.current = group, group
        if self._first is None:
            self._first = group
        return True

    @property
    def has_begun_again(self) -> bool:
        return self.current == self._first

    @property
    def following(self) -> int | None:
        follower = self._followers.get(self.current, self._first)
        return follower if self._wraps or follower != self._first else None
