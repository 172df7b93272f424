"""Notices from a few of its words that a whole weight has changed without torch counting it, as through `.data`."""

from __future__ import annotations

import types
from collections.abc import Sequence

import numpy
from numpy.typing import NDArray
from torch import Tensor

_WORD_BYTES = 4
_SAMPLES, _CANDIDATES = 8, 256
_FRACTIONS = numpy.arange(_CANDIDATES) * 0.6180339887 % 1
"""Where in a weight to sample. Multiples of the golden ratio are spread evenly, and follow no power of two."""


class Samples:
    """A few words of each weight. They are read by address, so the weights must stay where they are."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        words = numpy.concatenate(
            [numpy.empty(0, numpy.int64), *(_chosen_words(one) for one in weights if one.numel())]
        )
        self._memory, self._places = _reach(words)
        self.seen = self._memory.take(self._places).tobytes()

    def are_unchanged(self) -> bool:
        return self._memory.take(self._places).tobytes() == self.seen


def _chosen_words(weight: Tensor) -> NDArray[numpy.int64]:
    """Half of them are not zero, if such are found, since scaling a sparse weight leaves most of it as it was."""
    index = numpy.unravel_index((_FRACTIONS * weight.numel()).astype(numpy.int64), tuple(weight.shape) or (1,))
    offsets = numpy.array(weight.stride() or (0,), numpy.int64) @ numpy.array(index, numpy.int64)
    words = (weight.data_ptr() + (offsets + 1) * weight.itemsize - 1) // _WORD_BYTES  # those that hold the exponents
    memory, places = _reach(words)
    others = words[_SAMPLES // 2 :][numpy.argsort(memory.take(places[_SAMPLES // 2 :]) << 1 == 0, kind="stable")]
    return numpy.unique(numpy.concatenate([words[: _SAMPLES // 2], others[: _SAMPLES // 2]]))


def _reach(words: NDArray[numpy.int64]) -> tuple[NDArray[numpy.uint32], NDArray[numpy.int64]]:
    """An array over all memory between some words, so that one gather reads them, and their places in it."""
    if not len(words):
        return numpy.empty(0, numpy.uint32), words
    first = int(words.min())
    layout = {
        "data": (first * _WORD_BYTES, True),
        "shape": (int(words.max()) - first + 1,),
        "typestr": "=u4",
        "version": 3,
    }
    return numpy.asarray(types.SimpleNamespace(__array_interface__=layout)), words - first
