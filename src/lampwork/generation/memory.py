"""Shares out the pages and slots of a generator, and keeps finished sequences for later prompts that begin alike.

Pages are handed out lowest first, and the system gives them memory only once they are written. So the cache grows to
the most that was ever in use, and no further.
"""

from __future__ import annotations

import ctypes
import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lampwork.generation.description import PAGE, Description, pages_for
from lampwork.generation.steps import Context

_KEPT_FOR_EACH_SEQUENCE = 2


class _Kept(NamedTuple):
    tokens: Any
    pages: list[int]
    slot: int | None


class _Numbers:
    def __init__(self) -> None:
        self._returned: list[int] = []
        self.next = 0

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self.next += 1
        return self.next - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)

    @property
    def taken(self) -> int:
        return self.next - len(self._returned)


class _Rows:
    """Buffers with a row for each page, or for each slot."""

    def __init__(self, buffers: Iterable[tuple[int, int]], count: int) -> None:
        self._rows = [(address, size // count) for address, size in buffers]

    def copy(self, target: int, source: int) -> None:
        for address, size in self._rows:
            ctypes.memmove(address + target * size, address + source * size, size)

    def clear(self, target: int) -> None:
        for address, size in self._rows:
            ctypes.memset(address + target * size, 0, size)


class Memory:
    def __init__(self, description: Description, buffers: Mapping[str, tuple[int, int]]) -> None:
        """`buffers` has the address and the bytes of each."""
        self._description, self._recurs = description, bool(description.states)
        self._pools = _Rows(map(buffers.__getitem__, description.pools), description.pages)
        self._states = _Rows(map(buffers.__getitem__, description.states), description.slots)
        self._pages, self._slots = _Numbers(), _Numbers()
        self._held, self._kept_pages = Counter[int](), Counter[int]()
        """How many running sequences, and how many kept ones, have each page."""
        self._kept: list[_Kept] = []
        """The one that was used longest ago comes first."""
        spare_slots = description.slots - description.max_sequences
        self._most_kept = spare_slots if self._recurs else _KEPT_FOR_EACH_SEQUENCE * description.max_sequences

    @property
    def pages_in_use(self) -> int:
        return len(self._held)

    @property
    def pages_kept(self) -> int:
        """Those that only a later prompt may want."""
        return self._pages.taken - len(self._held)

    # ---- running sequences

    def admit(self, context: Context, spare: int) -> bool:
        """Finds room for a sequence, if `spare` pages are then left. Any known prefix counts as computed."""
        kept, length = self._best_match(context)
        shared = kept.pages[: length // PAGE] if kept else []
        needed = (
            pages_for(len(context.tokens)) + pages_for(context.source_keys) - sum(page in self._held for page in shared)
        )
        if len(self._held) + needed + spare > self._description.pages:
            return False
        if self._recurs:
            context.slot = self._slots.take()
            self._states.copy(context.slot, kept.slot) if kept and kept.slot is not None else self._states.clear(
                context.slot
            )
        self._held.update(shared)
        context.pages, context.computed = shared, length
        if kept:
            self._kept = [*(one for one in self._kept if one is not kept), kept]
            if length % PAGE:  # if making room frees the source, nothing has written to it yet
                context.pages.append(self._take_page())
                self._pools.copy(context.pages[-1], kept.pages[length // PAGE])
        self.grow(context, len(context.tokens))
        context.source_pages = [self._take_page() for _ in range(pages_for(context.source_keys))]
        return True

    def grow(self, context: Context, length: int) -> bool:
        if len(self._held) + (missing := pages_for(length) - len(context.pages)) > self._description.pages:
            return False
        context.pages += (self._take_page() for _ in range(missing))
        return True

    def release(self, context: Context) -> None:
        self._let_go((*context.pages, *context.source_pages), self._held)
        if context.slot is not None:
            self._slots.give_back(context.slot)
        context.pages, context.source_pages, context.slot, context.computed = [], [], None, 0
        while self._kept and self.pages_kept > self._description.pages // 2:
            self._forget(0)

    def _take_page(self) -> int:
        while self._pages.taken >= self._description.pages:
            self._forget(0)
        self._held[page := self._pages.take()] += 1
        return page

    def _let_go(self, pages: Iterable[int], holders: Counter[int]) -> None:
        for page in pages:
            holders[page] -= 1
            if not holders[page]:
                del holders[page]
                if page not in self._held and page not in self._kept_pages:
                    self._pages.give_back(page)

    # ---- kept sequences

    def keep(self, context: Context) -> None:
        """Remembers what has been computed of a sequence, which may go on; but not if that depends on a source."""
        if context.source_keys or not context.computed:
            return
        tokens = np.array(context.tokens[: context.computed])
        for number, one in reversed(list(enumerate(self._kept))):
            common = _common_length(one.tokens, tokens)
            if common == len(one.tokens) and (common == len(tokens) or not self._recurs):
                self._forget(number)
            elif common == len(tokens) and not self._recurs:
                return
        if len(self._kept) >= self._most_kept:
            self._forget(0)
        slot = None
        if context.slot is not None:
            self._states.copy(slot := self._slots.take(), context.slot)
        self._kept.append(_Kept(tokens, context.pages[: pages_for(context.computed)], slot))
        self._kept_pages.update(self._kept[-1].pages)

    def _best_match(self, context: Context) -> tuple[_Kept | None, int]:
        """The last token is always computed, for its logits. A recurrent state serves only where its sequence ended."""
        tokens = np.array(context.tokens[:-1], np.int64)
        matches = ((one, _common_length(one.tokens, tokens)) for one in self._kept)
        usable = [
            (one, length) for one, length in matches if length and not (self._recurs and length < len(one.tokens))
        ]
        return max(usable, key=lambda match: match[1], default=(None, 0))

    def _forget(self, number: int) -> None:
        kept = self._kept.pop(number)
        self._let_go(kept.pages, self._kept_pages)
        if kept.slot is not None:
            self._slots.give_back(kept.slot)


def _common_length(first: Any, second: Any) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
