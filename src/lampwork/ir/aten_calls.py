"""A graph as a list of ATen calls on plain descriptions of tensors, with nothing of torch's tracing left in it.

Views are not calls. A `Ref` says which storage it looks onto and how, and that is all that a view does.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lampwork.ir.nodes import SourceLine, SymbolSource
from lampwork.ir.sizes import Shape, Size, Symbol
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.aten import Operator
from lampwork.support.trees import leaves, map_leaves

CPU = torch.device("cpu")
DIVISION_BY_ZERO = "division by zero"
"""The message of an assertion that raises `ZeroDivisionError`."""


class Unlowerable(Exception):
    """The graph has something that the IR cannot describe, so it must be cut there."""

    origin: SourceLine | None = None
    node: Any = None
    """The FX node that is to blame, if it is known."""


@dataclass(frozen=True, slots=True)
class Ref:
    storage: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size
    conjugate: bool = False
    negative: bool = False
    device: torch.device = CPU

    def on(self, storage: int) -> Ref:
        layout = self.dtype, self.shape, self.strides, self.offset
        return Ref(storage, *layout, self.conjugate, self.negative, self.device)


@dataclass(frozen=True)
class Formula:
    """A float or truth value that is known only at run time: a function by sympy's name for it, or a symbol."""

    function: str
    operands: tuple[Formula | Size | float | str, ...]


class Control(enum.Enum):
    """Stands in a call in place of an operator. The calls up to the matching `END` are a block."""

    FOR = enum.auto()
    """Its arguments are the count, and a `Symbol` for the counter."""
    WHILE = enum.auto()
    """Its argument is a boolean scalar, which the block writes to."""
    IF = enum.auto()
    """Its argument is a tensor of one element, or a truth value."""
    ELSE = enum.auto()
    END = enum.auto()


class AtenCall(NamedTuple):
    operator: Operator | Control | Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any
    origin: SourceLine | None = None
    autocast: torch.dtype | None = None

    def with_leaves(
        self, function: Callable[[Any], Any], origin: SourceLine | None, autocast: torch.dtype | None
    ) -> AtenCall:
        arguments, keywords, result = map_leaves(function, (self.arguments, self.keywords, self.result))
        return AtenCall(self.operator, arguments, keywords, result, origin, autocast)

    @property
    def sizes(self) -> list[Size]:
        return sizes_in((self.arguments, self.keywords, self.result))

    @property
    def read(self) -> set[int]:
        """The storages that it takes."""
        return storages_in((self.arguments, self.keywords))

    @property
    def written(self) -> set[int]:
        """Those of them that it writes to."""
        if not isinstance(self.operator, Operator):
            return set()
        return storages_in(aten.written(self.operator, self.arguments, self.keywords))


def storages_in(tree: Any) -> set[int]:
    return {leaf.storage for leaf in leaves(tree) if isinstance(leaf, Ref)}


def sizes_in(tree: Any) -> list[Size]:
    parts = ((*x.shape, *x.strides, x.offset) if isinstance(x, Ref) else (x,) for x in leaves(tree))
    return [size for part in parts for size in part if isinstance(size, Size)]


@dataclass
class Expansion:
    arguments: int
    inputs: dict[int, Ref] = field(default_factory=dict)
    """The arguments that are tensors, by position."""
    constants: dict[Ref, torch.Tensor] = field(default_factory=dict)
    symbols: dict[Symbol, SymbolSource] = field(default_factory=dict)
    derived: dict[Symbol, Formula] = field(default_factory=dict)
    """Integers that are no polynomial, such as `int(1.5 * n)`."""
    calls: list[AtenCall] = field(default_factory=list)
    outputs: tuple[Any, ...] = ()
    whole_outputs: set[int] = field(default_factory=set)
    """The outputs that are an argument itself, or a new tensor, and no view of one."""
    detached_outputs: set[int] = field(default_factory=set)
    """The outputs that share the memory of an argument or another output, but not its history."""
    versioned: set[int] = field(default_factory=set)
    """The arguments that autograd would know to be written. It misses batch statistics, and writes through `data`."""
    combined: set[tuple[int, int]] = field(default_factory=set)
    """Pairs of arguments of which one operator writes the first and reads the second."""
    aliased: set[int] = field(default_factory=set)
    """The arguments that shared memory with another when they were traced."""
    consumed: set[int] = field(default_factory=set)
    """The arguments that the program may empty once it has read them for the last time."""
    saved: set[int] = field(default_factory=set)
    """The outputs on the CPU that only a backward pass will see."""
    is_faithful: bool = False
    """Whether the outputs are laid out as the graph's examples are. Those are wrong where torch's fake kernels are."""
    grad_mode: bool | None = None
    """What the graph leaves grad mode switched to, if it does."""

    @property
    def all_inputs(self) -> dict[int, Ref]:
        """A program takes the constants as further arguments."""
        return self.inputs | dict(enumerate(self.constants, self.arguments))
