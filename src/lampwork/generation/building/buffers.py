"""The buffers in which a generator's functions keep what they know of each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lampwork.frontend.direct import untraced
from lampwork.ir.pages import PAGE, record_length

_Row: TypeAlias = Callable[[torch.dtype], tuple[int, ...]]


class Buffers:
    """Each is made when a trace first asks for it. It stands for zeros, and takes no memory."""

    def __init__(self, pages: int, slots: int, dtype: torch.dtype | None, names: dict[int, str]) -> None:
        """`dtype` is that of the pages, if it is not the model's. `names` gains each buffer's."""
        self.pages, self.slots, self._dtype, self._names = pages, slots, dtype, names
        self.pools: dict[str, _Row] = {}
        self.states: list[str] = []
        self._tensors: dict[str, Tensor] = {}

    def records(self, name: str, key: Tensor, value: Tensor) -> Tensor:
        """A pool for our own attention. Keys and values are `[tokens, heads, dim]`."""
        heads, dim, value_dim = map(int, (key.shape[1], key.shape[2], value.shape[2]))
        return self._pool(name, lambda dtype: (heads, record_length(dim, value_dim, dtype)), self._dtype or key.dtype)

    def rows(self, name: str, like: Tensor) -> Tensor:
        """A pool with a plain row for each token. Those have no scales, so they are never bytes."""
        shape = PAGE, *map(int, like.shape[1:])
        return self._pool(
            name, lambda _: shape, torch.float16 if self._dtype == torch.int8 else self._dtype or like.dtype
        )

    def state(self, name: str, like: Tensor) -> Tensor:
        self.states += [name] * (name not in self.states)
        return self._buffer(name, (self.slots, *like.shape[1:]), like.dtype)

    def _pool(self, name: str, row: _Row, dtype: torch.dtype) -> Tensor:
        self.pools.setdefault(name, row)
        return self._buffer(name, (self.pages, *row(dtype)), dtype)

    def _buffer(self, name: str, shape: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        if name not in self._tensors:
            with untraced():
                self._tensors[name] = torch.zeros((), dtype=dtype).expand(shape)
            self._names[id(self._tensors[name])] = name
        return self._tensors[name]

    def stand_ins(self, count: int) -> dict[str, Tensor]:
        """Real ones with so many pages or slots. Their pages are float32, so that nothing is rounded."""
        pools = {name: torch.zeros(count, *row(torch.float32)) for name, row in self.pools.items()}
        return pools | {
            name: torch.zeros(count, *(x := self._tensors[name]).shape[1:], dtype=x.dtype) for name in self.states
        }
