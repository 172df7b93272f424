"""Packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from lampwork.support.pytorch.state import flatten_by_attributes, with_varying_length

Integers: TypeAlias = Tensor | Sequence[int]


class Varlen:
    """Sequences that lie end to end in a batch of 1. Sequence `n` has the tokens from offset `n` up to offset `n + 1`.

    The maxima are at least the length of the longest. All of it is held in tensors, so compiled code depends on none of
    the numbers, nor on how many sequences there are.
    """

    def __init__(
        self, query_offsets: Integers, key_offsets: Integers, max_query: int | Tensor, max_key: int | Tensor
    ) -> None:
        self.query_offsets = with_varying_length(_integers("query_offsets", query_offsets))
        self.key_offsets = with_varying_length(_integers("key_offsets", key_offsets))
        if self.query_offsets.shape != self.key_offsets.shape or self.query_offsets.shape[0] < 1:
            raise ValueError(
                "query_offsets and key_offsets must each have one entry more than there are sequences, "
                f"but they have {len(self.query_offsets)} and {len(self.key_offsets)}"
            )
        self.maxima = torch.stack([_integer("max_query", max_query), _integer("max_key", max_key)])

    @staticmethod
    def export_shapes() -> list[Any]:
        """Its entry in `dynamic_shapes`, unless the caller gives one."""
        return [{0: torch.export.Dim.AUTO}, {0: torch.export.Dim.AUTO}, None]

    @classmethod
    def from_lengths(cls, query_lengths: Integers, key_lengths: Integers | None = None) -> Varlen:
        """Without `key_lengths`, each sequence has as many keys as queries."""
        queries = _integers("query_lengths", query_lengths)
        keys = queries if key_lengths is None else _integers("key_lengths", key_lengths)
        if queries.shape != keys.shape:
            raise ValueError(f"there are {len(queries)} query_lengths, but {len(keys)} key_lengths")
        queries, keys = F.pad(queries, (1, 0)), F.pad(keys, (1, 0))
        return cls(queries.cumsum(0, dtype=torch.int32), keys.cumsum(0, dtype=torch.int32), queries.max(), keys.max())

    @property
    def max_query(self) -> int:
        return int(self.maxima[0])

    @property
    def max_key(self) -> int:
        return int(self.maxima[1])

    def to(self, device: torch.device | str) -> Varlen:
        return Varlen(self.query_offsets.to(device), self.key_offsets.to(device), self.maxima[0], self.maxima[1])

    def __repr__(self) -> str:
        return f"Varlen({self.query_offsets}, {self.key_offsets}, {self.maxima[0]}, {self.maxima[1]})"


flatten_by_attributes(Varlen, ("query_offsets", "key_offsets", "maxima"), "lampwork.Varlen")


def require_integers(name: str, tensor: Tensor, rank: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != rank:
        raise ValueError(
            f"{name} must be int32 or int64 with {rank} dimensions, not {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    return tensor


def _integers(name: str, numbers: Integers) -> Tensor:
    if not isinstance(numbers, Tensor):
        numbers = torch.tensor(numbers) if len(numbers) else torch.empty(0, dtype=torch.int32)
    return require_integers(name, numbers, 1)


def _integer(name: str, number: int | Tensor) -> Tensor:
    """A scalar tensor on the CPU, since the host needs its value to launch a GPU kernel."""
    if not isinstance(number, Tensor):
        if not isinstance(number, int | torch.SymInt):
            raise ValueError(f"{name} must be an integer, not {number!r}")
        return torch.full((), number, dtype=torch.int64, device="cpu")
    return require_integers(name, number, 0).to("cpu", torch.int64)
