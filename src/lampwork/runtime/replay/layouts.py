"""Where a step's outputs lie, so that they can be made again on other memory with the same strides and aliasing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lampwork.support.pytorch import aten


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    """The offset in bytes."""

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), _start(tensor))

    def on(self, storage: UntypedStorage, shift: int = 0) -> Tensor:
        offset = (self.start + shift) // self.dtype.itemsize
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, self.shape, self.strides)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


@dataclass(frozen=True)
class _View:
    position: int
    layout: Layout | None
    """This is None if the output is the input itself."""
    base_start: int

    def of(self, base: Tensor) -> Tensor:
        if (layout := self.layout) is None:
            return base
        shift = _start(base) - self.base_start
        if layout.dtype != base.dtype:
            return layout.on(base.untyped_storage(), shift)
        return base.as_strided(layout.shape, layout.strides, (layout.start + shift) // base.itemsize)


class Outputs:
    """Holds no tensor. A storage that the step made is known by the position of the first output on it."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        given = {aten.memory_of(x): n for n, x in enumerate(inputs) if isinstance(x, Tensor)}
        same = {id(x): n for n, x in enumerate(inputs)}
        firsts: dict[int, int] = {}
        self._others = [None if isinstance(x, Tensor) else x for x in outputs]
        self._views: dict[int, _View] = {}
        self._made: dict[int, tuple[int, Layout]] = {}
        for position, x in enumerate(outputs):
            if not isinstance(x, Tensor):
                continue
            if id(x) in same:
                self._views[position] = _View(same[id(x)], None, 0)
            elif (base := given.get(aten.memory_of(x))) is not None:
                self._views[position] = _View(base, Layout.of(x), _start(inputs[base]))
            else:
                self._made[position] = firsts.setdefault(aten.memory_of(x), position), Layout.of(x)
        self.storages = {n: (outputs[n].untyped_storage().nbytes(), outputs[n].device) for n in firsts.values()}
        """The size and device of each."""

    def tensors_on(self, storages: Mapping[int, UntypedStorage]) -> dict[int, Tensor]:
        """The outputs that are views of these tensors."""
        return {n: layout.on(storages[first]) for n, (first, layout) in self._made.items() if first in storages}

    def complete(self, inputs: Sequence[Any], made: Mapping[int, Tensor]) -> list[Any]:
        views = {n: view.of(inputs[view.position]) for n, view in self._views.items()}
        return [made[n] if n in made else views.get(n, other) for n, other in enumerate(self._others)]

    def unwritten(self, inputs: Sequence[Any], storages: Mapping[int, UntypedStorage]) -> list[Any]:
        """Outputs with no values, on `storages` and for the rest on new memory."""
        new = {n: UntypedStorage(size, device=at) for n, (size, at) in self.storages.items() if n not in storages}
        return self.complete(inputs, self.tensors_on({**new, **storages}))
