"""Puts weights in pinned memory, with little to spare.

Torch rounds each pinned allocation up to a power of two, so weights that were pinned one by one could take twice their
size. Here they are packed into slabs whose sizes are powers of two already.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lampwork.support.pytorch.subclasses import get_data, map_parts, parts, set_data

_ALIGNMENT = 64
_WEIGHTS_IN_A_SLAB = 16
"""About how many of the largest weights fit. A larger slab would waste less, but is allocated while the weights that
will fill it still take their old memory."""


def pin(weights: Sequence[Tensor]) -> list[Tensor]:
    """Works in place, and returns the slabs. Torch does not know that a copy from a weight reads one of them."""
    sizes = {weight: sum(map(_room_for, parts(weight).values())) for weight in weights}
    slabs = []
    for size, members in _pack({weight: size for weight, size in sizes.items() if size}):
        slabs.append(slab := _Slab(size))
        for weight in members:
            with torch.inference_mode(weight.is_inference()):
                set_data(weight, map_parts(slab.take, get_data(weight)))
    return [slab.memory for slab in slabs]


def _room_for(part: Tensor) -> int:
    """0 for one that is left where it is."""
    if not part.is_cpu or part.layout != torch.strided or part.is_quantized or part.is_pinned():
        return 0
    return -(-part.nbytes // _ALIGNMENT) * _ALIGNMENT


def _pack(sizes: dict[Tensor, int]) -> Iterator[tuple[int, list[Tensor]]]:
    """Each slab's size and weights, by first fit with the largest first. It wastes about one weight at most."""
    waiting = sorted(sizes, key=sizes.__getitem__, reverse=True)
    while waiting:
        largest, left = sizes[waiting[0]], sum(sizes[weight] for weight in waiting)
        size = min(_round_up(_WEIGHTS_IN_A_SLAB * largest), _round_down(left + largest))
        free, members, others = size, [], []
        for weight in waiting:
            if sizes[weight] <= free:
                free -= sizes[weight]
                members.append(weight)
            else:
                others.append(weight)
        waiting = others
        yield _round_up(size - free), members


def _round_up(size: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (size - 1).bit_length()


def _round_down(size: int) -> int:
    return 1 << size.bit_length() - 1


class _Slab:
    def __init__(self, size: int) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu").new_empty(size, pin_memory=True)
        self._used = 0

    def take(self, part: Tensor) -> Tensor:
        """Its copy has a storage of its own, or saving or copying one weight would take the whole slab along."""
        if not (room := _room_for(part)):
            return part
        storage = self.memory.untyped_storage()[self._used : self._used + part.nbytes]
        self._used += room
        strides = torch.empty_like(part, device="meta").stride()
        return torch.empty(0, dtype=part.dtype, device="cpu").set_(storage, 0, part.shape, strides).copy_(part)
