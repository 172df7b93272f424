"""The host's side of a program, as plain data: what to put in its slots, to allocate, to call, and to return.

Arguments of calls, and outputs, are trees of tuples, lists and dicts. A leaf is one of the first five classes below, or
else stands for itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from lampwork.ir.nodes import SymbolSource
from lampwork.ir.sizes import Shape, Symbol
from lampwork.runtime.workload import Workload


@dataclass(frozen=True)
class Slot:
    """The size that the program has left in a slot."""

    number: int


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class SlotTensor:
    """The tensor whose address is in a slot."""

    slot: int


SlotSizes: TypeAlias = tuple[int | Slot, ...]


@dataclass(frozen=True)
class TensorView:
    base: Argument | SlotTensor
    dtype: torch.dtype
    shape: SlotSizes
    strides: SlotSizes
    offset: int | Slot
    conjugate: bool
    negative: bool


@dataclass(frozen=True)
class TensorItem:
    """The Python number in a tensor."""

    base: Argument | SlotTensor


@dataclass(frozen=True)
class Allocate:
    slot: int
    dtype: torch.dtype
    shape: SlotSizes
    strides: SlotSizes


@dataclass(frozen=True)
class AllocateSaved(Allocate):
    """For a tensor that only a backward pass will see. It comes from `heap.py`."""


@dataclass(frozen=True)
class Release:
    slot: int


@dataclass(frozen=True)
class EmptyArgument:
    """Lets go of an argument's memory. The caller has passed an alias for that purpose."""

    position: int


@dataclass(frozen=True)
class Result:
    """One leaf of what a call returns. Its sizes are formulas, since the host may only just have learned a symbol."""

    place: int
    slot: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    symbols: tuple[tuple[Symbol, int], ...]
    """The symbols in the layout, each with its slot."""
    learned: tuple[tuple[int, int], ...]
    """Each dimension that gives a symbol its value, with that one's slot."""
    is_relied_on: bool
    """Whether its layout matters. Others pass from torch to torch as they are."""


@dataclass(frozen=True)
class TorchCall:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[Result, ...]


Action: TypeAlias = Allocate | Release | EmptyArgument | TorchCall


@dataclass(frozen=True)
class Failure:
    error: type[Exception]
    message: str
    details: int

    def with_details(self, numbers: Sequence[int]) -> Exception:
        return self.error(self.message.format(*numbers[: self.details]) if self.details else self.message)


@dataclass(frozen=True)
class FrozenBuffer:
    """Memory that a frozen program fills once."""

    bytes: int
    source: int | None = None
    """For a packed copy of an argument, its position. Two with one `recipe` and one argument are equal."""
    recipe: str = ""
    calibration: str | None = None
    """For a quantized copy, the name of its calibration, or "". The preparation skips it if it is given no address."""


@dataclass(frozen=True)
class Script:
    slot_count: int
    inputs: tuple[int, ...]
    """The arguments whose addresses fill the first slots. Then come the constants', and the symbols' values."""
    symbols: tuple[SymbolSource, ...]
    prologue: tuple[Action, ...]
    requests: tuple[tuple[Action, ...], ...]
    outputs: tuple[Any, ...]
    failures: tuple[Failure, ...]
    cells: tuple[int, ...]
    """The slots of the arena."""
    has_sizes_from_data: bool
    """A loop counts too. Such a program cannot be recorded with its sizes filled in."""
    workload: Workload = field(default_factory=Workload)
    constants: tuple[FrozenBuffer, ...] = ()
    frozen: tuple[int, ...] | None = None
    """The arguments that the preparation reads, if there is one."""

    @property
    def actions(self) -> list[Action]:
        return [*self.prologue, *(action for request in self.requests for action in request)]
