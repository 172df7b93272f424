"""Chooses, by a call's size, the build that runs it, and whether that is recorded or replayed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from lampwork.ir.nodes import SymbolSource
from lampwork.runtime.actions import symbol_reader
from lampwork.runtime.executable import Run
from lampwork.runtime.replay.context import get_forward_context
from lampwork.runtime.replay.cpu_recorder import record_on_cpu
from lampwork.runtime.replay.split_graph import SplitGraph
from lampwork.support.counters import counters

MOST_RECORDINGS = 1024
"""How many recordings a graph keeps. A size or key that never repeats would otherwise keep adding them."""


class RecordFunction(Protocol):
    def __call__(
        self, graph: SplitGraph, arguments: Sequence[Any], *, whole: bool, weights: Sequence[int]
    ) -> tuple[Sequence[Any], Run]:
        """Makes a call. Returns its outputs, and what makes later calls that have the same sizes.

        Their arguments may be anywhere, and their outputs belong to the caller. Unless `whole`, live steps stay live.
        `weights` are the positions of the arguments that seldom move.
        """


def recorder_for(arguments: Sequence[Any]) -> RecordFunction:
    device = next((x.device for x in arguments if isinstance(x, Tensor) and x.is_cuda), None)
    if device is None:
        return record_on_cpu
    from lampwork.runtime.replay.cuda_device import Gpu
    from lampwork.runtime.replay.cuda_recorder import record_on_cuda

    return functools.partial(record_on_cuda, Gpu.shared(device))


@dataclass(eq=False)
class BySize:
    general: SplitGraph
    static: dict[int, SplitGraph]
    size: SymbolSource
    symbols: tuple[SymbolSource, ...]
    replay_sizes: frozenset[int]
    whole: bool
    weights: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self._size = symbol_reader(self.size)
        self._symbols = [symbol_reader(source) for source in self.symbols]
        self._count = 1 if self.whole else self.general.capturable
        self._recordings: dict[Hashable, Run] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        size = self._size(arguments)
        if size not in self.replay_sizes or not (context := get_forward_context()).replay:
            return self.static.get(size, self.general)(*arguments)
        key = context.key, *[read(arguments) for read in self._symbols]
        if play := self._recordings.get(key):
            counters.add("replays", self._count)
            return play(*arguments)

        graph = self.static.get(size, self.general)
        outputs, play = recorder_for(arguments)(graph, arguments, whole=self.whole, weights=self.weights)
        with self._lock:
            if self._recordings.setdefault(key, play) is play:  # or another thread was quicker
                counters.add("captures", self._count)
            if len(self._recordings) > MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        return outputs
