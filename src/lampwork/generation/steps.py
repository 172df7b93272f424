"""Calls a generator's functions on parts of sequences."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from lampwork.generation.description import DECODE, ENCODE, PAGE, STEP, Description, pages_for


@dataclass(eq=False)
class Context:
    """A sequence of tokens, and where the model's memory of them is."""

    tokens: list[int]
    computed: int = 0
    """How many of them the model has seen."""
    pages: list[int] = field(default_factory=list)
    slot: int | None = None
    source_pages: list[int] = field(default_factory=list)
    source_keys: int = 0


class Part(NamedTuple):
    """The next tokens of a sequence."""

    context: Context
    tokens: list[int]
    wanted: int = 1
    """For how many of the last of them the logits are needed."""


class Function(Protocol):
    @property
    def input_names(self) -> list[str]: ...

    def call_flat(self, inputs: Sequence[Any]) -> Sequence[Any]: ...

    def _on_integers(self) -> Callable[[Sequence[list[int]], int, int], None] | None: ...


def _places(pages: list[int], first: int, count: int) -> list[int]:
    return [pages[at // PAGE] * PAGE + at % PAGE for at in range(first, first + count)]


def _all_places(pages: list[int], count: int) -> list[int]:
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:count].tolist()  # type: ignore[no-any-return]


def _table(rows: list[list[int]]) -> list[int]:
    width = max(map(len, rows))
    return list(itertools.chain.from_iterable(row + row[-1:] * (width - len(row)) for row in rows))


def _ends(parts: Sequence[Part]) -> list[int]:
    return list(itertools.accumulate(len(part.tokens) for part in parts))


_INPUTS: dict[str, Callable[[Sequence[Part]], list[int]]] = {
    "tokens": lambda parts: [token for part in parts for token in part.tokens],
    "positions": lambda parts: [n for one, tokens, _ in parts for n in range(one.computed, one.computed + len(tokens))],
    "places": lambda parts: [n for one, tokens, _ in parts for n in _places(one.pages, one.computed, len(tokens))],
    "ends": _ends,
    "lengths": lambda parts: [one.computed + len(tokens) for one, tokens, _ in parts],
    "table": lambda parts: _table([one.pages[: pages_for(one.computed + len(tokens))] for one, tokens, _ in parts]),
    "wanted": lambda parts: [
        n for part, end in zip(parts, _ends(parts), strict=True) for n in range(end - part.wanted, end)
    ],
    "slots": lambda parts: [part.context.slot or 0 for part in parts],
    "source_lengths": lambda parts: [part.context.source_keys for part in parts],
    "source_table": lambda parts: _table([part.context.source_pages for part in parts]),
    # The last two are for a model that attends in its own way, and so takes one sequence at a time.
    "earlier": lambda parts: _all_places(parts[0].context.pages, parts[0].context.computed),
    "source_places": lambda parts: _all_places(parts[0].context.source_pages, parts[0].context.source_keys),
}
"""What a function may take, by name. `runtime/c/generate.c` makes the same for one sequence."""


_TABLES = ("table", "source_table")
"""The inputs that have a row for each sequence."""


class Steps:
    """For one thread. The logits of a call last until the next."""

    def __init__(self, description: Description, functions: Mapping[str, Function]) -> None:
        self._description, self._functions = description, functions
        self._names = {name: functions[name].input_names for name in functions.keys() - {ENCODE}}
        self._quick = {name: functions[name]._on_integers() for name in self._names}
        self._logits, self._address = np.empty((0, description.vocabulary), np.float32), 0

    def encode(self, context: Context, source: Any) -> None:
        self._functions[ENCODE].call_flat([source, np.array(_all_places(context.source_pages, context.source_keys))])

    def calls(self, parts: Sequence[Part]) -> list[list[Part]]:
        """Groups the parts into those that can run together."""
        recurs, batches = DECODE in self._functions, self._description.batches
        together = [part for part in parts if batches and not (recurs and len(part.tokens) > 1)]
        alone = [[part] for part in parts if not batches or (recurs and len(part.tokens) > 1)]
        return [together, *alone] if together else alone

    def run(self, parts: Sequence[Part]) -> list[Any]:
        """Runs one group. Returns the wanted logits of each part, and leaves it to the caller to count its tokens."""
        name = DECODE if DECODE in self._functions and len(parts[0].tokens) == 1 else STEP
        inputs, logits = [_INPUTS[one](parts) for one in self._names[name]], self._logits
        ends = list(itertools.accumulate(part.wanted for part in parts))
        if quick := self._quick[name]:
            if len(logits) < ends[-1]:
                logits = self._logits = np.empty((ends[-1], logits.shape[1]), np.float32)
                self._address = logits.ctypes.data
            quick(inputs, len(parts), self._address)
        else:
            pairs = zip(self._names[name], inputs, strict=True)
            arrays = [
                np.array(one, np.int64).reshape((len(parts), -1) if key in _TABLES else len(one)) for key, one in pairs
            ]
            (logits,) = self._functions[name].call_flat(arrays)
        return [logits[end - part.wanted : end] for part, end in zip(parts, ends, strict=True)]
