"""The values that a frozen program works out from its weights: once for each set of weights that it is called with."""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lampwork.runtime.blocks import Block, lay_out
from lampwork.runtime.samples import Samples
from lampwork.runtime.script import FrozenBuffer
from lampwork.support.pytorch import aten
from lampwork.support.safetensors import as_bytes

Prepare: TypeAlias = Callable[[Sequence[Any], list[int]], None]
"""Takes a call's arguments, and fills in the constants at some addresses."""


class _Place:
    """One constant's memory."""

    def __init__(self, owner: Block | Tensor, address: int) -> None:
        self.owner, self.address = owner, address


class Prepared(NamedTuple):
    """Whoever uses the addresses holds this."""

    state: list[int]
    addresses: list[int]
    places: list[_Place]
    samples: Samples

    def is_of(self, state: list[int]) -> bool:
        return self.state == state and self.samples.are_unchanged()


_shared: weakref.WeakValueDictionary[Hashable, _Place] = weakref.WeakValueDictionary()
"""Packed weights by recipe and source, so that the graphs of one model share one copy of each."""

calibrated: weakref.WeakValueDictionary[tuple[str, int], Tensor] = weakref.WeakValueDictionary()
"""The bytes that calibrations have made, by each one's name and the checksum of the weight that it saw."""


class Constants:
    def __init__(
        self, constants: Sequence[FrozenBuffer], weights: Callable[[Sequence[Any]], Sequence[Tensor]], prepare: Prepare
    ) -> None:
        self._constants, self._weights, self._fill = constants, weights, prepare
        self._prepared: dict[tuple[int, ...], Prepared] = {}
        self._lock = threading.Lock()

    def of(self, arguments: Sequence[Any]) -> Prepared:
        """The constants for a call's weights. They are computed again if a weight has changed."""
        weights = self._weights(arguments)
        key, state = tuple(map(id, weights)), _state(weights)
        if (prepared := self._prepared.get(key)) and prepared.is_of(state):
            return prepared
        with self._lock:
            if not ((prepared := self._prepared.get(key)) and prepared.is_of(state)):
                if prepared is None:
                    self._forget_with_any(weights, key)
                prepared = self._prepared[key] = self._prepare(arguments, state)
        return prepared

    def _prepare(self, arguments: Sequence[Any], state: list[int]) -> Prepared:
        names = [_name(constant, arguments) for constant in self._constants]
        found = [
            _shared.get(name) or _calibrated(one, arguments) for name, one in zip(names, self._constants, strict=True)
        ]
        pairs = list(zip(self._constants, found, strict=True))
        offsets, size = lay_out(0 if old else one.bytes for one, old in pairs)
        block = Block(size)
        places = [old or _Place(block, block.address + offset) for old, offset in zip(found, offsets, strict=True)]
        addresses = [place.address for place in places]
        # Packing a shared copy again costs little, and writes the bytes that it has. Quantizing it again would not.
        skipped = [old is not None and one.calibration is not None for one, old in pairs]
        self._fill(arguments, [0 if skips else address for address, skips in zip(addresses, skipped, strict=True)])
        _shared.update((name, place) for name, place in zip(names, places, strict=True) if name)
        return Prepared(state, addresses, places, Samples(self._weights(arguments)))

    def _forget_with_any(self, weights: Sequence[Tensor], key: tuple[int, ...]) -> None:
        owner = weakref.ref(self)
        for weight in weights:
            weakref.finalize(weight, _forget, owner, key).atexit = False


def _forget(owner: weakref.ref[Constants], key: tuple[int, ...]) -> None:
    if constants := owner():
        constants._prepared.pop(key, None)


def _state(weights: Sequence[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, weights), *aten.versions(weights)]


def _name(constant: FrozenBuffer, arguments: Sequence[Any]) -> Hashable:
    if constant.source is None:
        return None
    weight = arguments[constant.source]
    # A quantized copy is not made again, so its name must change with writes that torch has not counted.
    contents = () if constant.calibration is None else (float(weight.detach().sum()).hex(), Samples([weight]).seen)
    return constant.recipe, constant.calibration, id(weight), *_state([weight]), contents


def _calibrated(constant: FrozenBuffer, arguments: Sequence[Any]) -> _Place | None:
    if not constant.calibration or constant.source is None:
        return None
    packed = calibrated.get((constant.calibration, checksum(arguments[constant.source])))
    return None if packed is None or packed.nbytes != constant.bytes else _Place(packed, packed.data_ptr())


def checksum(weight: Tensor) -> int:
    return zlib.crc32(as_bytes(weight))
