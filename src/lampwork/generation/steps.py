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


def _places(pages: list[int], first: int, count: int) -> list[int]:
    return [pages[at // PAGE] * PAGE + at % PAGE for at in range(first, first + count)]


def _all_places(pages: list[int], count: int) -> Any:
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:count]


def _table(rows: list[list[int]]) -> list[list[int]]:
    width = max(map(len, rows))
    return [row + row[-1:] * (width - len(row)) for row in rows]


def _ends(parts: Sequence[Part]) -> list[int]:
    return list(itertools.accumulate(len(part.tokens) for part in parts))


_INPUTS: dict[str, Callable[[Sequence[Part]], Any]] = {
    "tokens": lambda parts: [token for part in parts for token in part.tokens],
    "positions": lambda parts: [n for one, tokens, _ in parts for n in range(one.computed, one.computed + len(tokens))],
    "places": lambda parts: [n for one, tokens, _ in parts for n in _places(one.pages, one.computed, len(tokens))],
    "ends": _ends,
    "lengths": lambda parts: [one.computed + len(tokens) for one, tokens, _ in parts],
    "table": lambda parts: _table([one.pages[: pages_for(one.computed + len(tokens))] for one, tokens, _ in parts]),
    "wanted": lambda parts: [
        n for part, end in zip(parts, _ends(parts), strict=True) for n in range(end - part.wanted, end)
    ],
    "slots": lambda parts: [part.context.slot for part in parts],
    "source_lengths": lambda parts: [part.context.source_keys for part in parts],
    "source_table": lambda parts: _table([part.context.source_pages for part in parts]),
    # The last two are for a model that attends in its own way, and so takes one sequence at a time.
    "earlier": lambda parts: _all_places(parts[0].context.pages, parts[0].context.computed),
    "source_places": lambda parts: _all_places(parts[0].context.source_pages, parts[0].context.source_keys),
}
"""What a function may take, by name. `runtime/c/generate.c` makes the same for one sequence."""


class Steps:
    def __init__(self, description: Description, functions: Mapping[str, Function]) -> None:
        self._description, self._functions = description, functions
        self._inputs = {
            name: [_INPUTS[one] for one in functions[name].input_names] for name in functions.keys() - {ENCODE}
        }

    def encode(self, context: Context, source: Any) -> None:
        self._functions[ENCODE].call_flat([source, _all_places(context.source_pages, context.source_keys)])

    def calls(self, parts: Sequence[Part]) -> list[list[Part]]:
        """Groups the parts into those that can run together."""
        recurs, batches = DECODE in self._functions, self._description.batches
        together = [part for part in parts if batches and not (recurs and len(part.tokens) > 1)]
        alone = [[part] for part in parts if not batches or (recurs and len(part.tokens) > 1)]
        return [together, *alone] if together else alone

    def run(self, parts: Sequence[Part]) -> list[Any]:
        """Runs one group. Returns the wanted logits of each part, and leaves it to the caller to count its tokens."""
        name = DECODE if DECODE in self._functions and len(parts[0].tokens) == 1 else STEP
        (logits,) = self._functions[name].call_flat([np.asarray(make(parts), np.int64) for make in self._inputs[name]])
        ends = itertools.accumulate(part.wanted for part in parts)
        return [logits[end - part.wanted : end] for part, end in zip(parts, ends, strict=True)]
