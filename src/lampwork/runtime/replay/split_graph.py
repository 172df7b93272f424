"""A split graph as data: a straight line of steps over numbered values, the arguments first."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.runtime.actions import gatherer
from lampwork.runtime.executable import Run
from lampwork.support.pytorch.custom_operators import shortest_way_to
from lampwork.support.trees import map_leaves


@dataclass(frozen=True)
class PieceInput:
    number: int


@dataclass(eq=False)
class SplitCall:
    """A call of a split operator."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """Trees with `Input`s in them, as the keywords are."""
    keywords: dict[str, Any]
    paths: tuple[tuple[int, ...], ...]
    """For each output, the indices that lead to it in the result."""
    skips_dispatch: bool

    def __post_init__(self) -> None:
        self._kernel = shortest_way_to(self.function, self.skips_dispatch)
        self._is_direct = not self.keywords and self.arguments == tuple(map(PieceInput, range(len(self.arguments))))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._is_direct:
            result = self._kernel(*inputs)
        else:
            filled = map_leaves(
                lambda x: inputs[x.number] if type(x) is PieceInput else x, (self.arguments, self.keywords)
            )
            result = self._kernel(*filled[0], **filled[1])
        return self.paths and [functools.reduce(operator.getitem, path, result) for path in self.paths]


@dataclass(frozen=True)
class PieceCall:
    run: Run
    inputs: tuple[int, ...]
    outputs: int
    """How many. They take the next numbers."""
    last_uses: tuple[int, ...]
    is_live: bool
    is_fixed: bool
    """Whether the sizes of its inputs follow from those of the graph's."""
    needs_host: bool = False
    """Whether it reads a number from a tensor, crosses between devices or communicates, so no CUDA graph holds it."""
    written: frozenset[int] = frozenset()
    """Positions of inputs that it may write to. Any other that it writes to has its version bumped."""


@dataclass(eq=False)
class SplitGraph:
    steps: tuple[PieceCall, ...]
    outputs: tuple[int, ...]
    written: frozenset[int] = frozenset()
    """The positions of the graph's arguments that it writes to."""

    def __post_init__(self) -> None:
        self.capturable = sum(not step.is_live for step in self.steps)
        self._runs = [step.run for step in self.steps]
        self._moves = [(gatherer(step.inputs), step.last_uses) for step in self.steps]
        self._results = gatherer(self.outputs)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return self.run_with(self._runs, arguments)

    def run_with(self, runs: Sequence[Run], arguments: Sequence[Any]) -> Sequence[Any]:
        """`runs` stand in for those of the steps."""
        values = list(arguments)
        for run, (gather, last_uses) in zip(runs, self._moves, strict=True):
            values += run(*gather(values))
            for number in last_uses:
                values[number] = None
        return self._results(values)
