"""What fusion makes: kernels, as lists of terms inside a loop nest.

A kernel names its buffers by number, so equal kernels of different layers compare equal and are compiled once.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from lampwork.ir import nodes
from lampwork.ir.attention import Pattern
from lampwork.ir.formats import Activations, Layout
from lampwork.ir.nodes import Reduction, SourceLine, Value, Windows
from lampwork.ir.pages import Sight
from lampwork.ir.sizes import Axis, Shape, Size


@dataclass(frozen=True)
class Term:
    dtype: torch.dtype
    operands: tuple[int, ...] = field(default=(), kw_only=True)
    """Places of earlier terms."""


@dataclass(frozen=True)
class Number(Term):
    literal: str
    """Python's spelling of it."""


@dataclass(frozen=True)
class Apply(Term):
    primitive: str


@dataclass(frozen=True)
class Position(Term):
    """Gives an axis the value of its operand, rather than a loop."""

    axis: Axis


@dataclass(frozen=True)
class Indexed(Term):
    """A term with an integer expression. Its operands end with the `Position`s that the expression mentions."""

    at: Size


@dataclass(frozen=True)
class IndexValue(Indexed):
    pass


@dataclass(frozen=True)
class Load(Indexed):
    buffer: int


@dataclass(frozen=True)
class Store(Indexed):
    buffer: int
    combine: str | None = None


STAGING = -1
"""The buffer of a row that waits to be rounded. It is the thread's own, and a `Store` to it is at the column."""


@dataclass(frozen=True)
class Fold(Term):
    """Reduces its operand over loops of its own."""

    reduction: Reduction
    axes: tuple[Axis, ...]
    is_wide: bool = False


@dataclass(frozen=True)
class Running(Term):
    """Combines its operand with its own last value, along the kernel's innermost axis."""

    primitive: str


@dataclass(frozen=True)
class TileValue(Term):
    """The element of a tuned kernel's result that an epilogue is at."""


@dataclass(frozen=True)
class Require(Term):
    """Fails the launch unless its first operand is true. The others are for the message."""


@dataclass(frozen=True)
class Rounding:
    """What a kernel does with each row that it has staged. The numbers are buffers."""

    activations: Activations
    rounded: int
    scaling: int | None


@dataclass(frozen=True)
class Loops:
    """Evaluates the last term, and any other store, for every point of a nest."""

    axes: tuple[Axis, ...]
    terms: tuple[Term, ...]
    ordered: frozenset[Axis] = frozenset()
    """Axes whose steps must be taken one after another."""
    rounding: Rounding | None = None


@dataclass(frozen=True)
class Strided:
    """An operand of a tuned kernel."""

    buffer: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size
    is_packed: bool = False
    """A packed operand has no strides."""


def _form_for(*factors: Strided) -> str | None:
    return "bfloat16" if all(factor.dtype == torch.bfloat16 for factor in factors) else None


@dataclass(frozen=True)
class Pack:
    """Packs a weight into the launch's second buffer."""

    weight: Strided


@dataclass(frozen=True)
class Matmul:
    left: Strided
    right: Strided
    epilogue: Loops
    """Its axes are the batch, the row and the column."""

    @property
    def form(self) -> str | None:
        """Which variant of the tuned kernel it takes, if not the plain one."""
        return "panels" if self.right.is_packed else _form_for(self.left, self.right)


@dataclass(frozen=True)
class PlainMatmul:
    left: Strided
    right: Strided
    result: int


@dataclass(frozen=True)
class Convolution:
    image: Strided
    weight: Strided
    out_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: Size
    channels_last: bool
    epilogue: Loops

    @property
    def form(self) -> str | None:
        return _form_for(self.image, self.weight)


@dataclass(frozen=True)
class Chain:
    """Products that each feed the next alone, which can run a band of rows at a time. `kernels.h` has the rules."""

    links: tuple[Matmul | Convolution, ...]


@dataclass(frozen=True)
class Quantize:
    """Like the next two, it numbers its buffers by their names in `quantized.h`."""

    layout: Layout
    weight: Strided
    buffers: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Dequantize:
    layout: Layout
    count: Size
    buffers: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class QuantizedProduct:
    layout: Layout
    windows: Windows
    buffers: tuple[tuple[str, int], ...]
    offset: Size
    """The bytes to skip of the packed weight."""
    epilogue: Loops


@dataclass(frozen=True)
class Attention:
    """An attention kernel. Its operands and results go by their names in `kernels.h`."""

    operands: tuple[tuple[str, Strided], ...]
    results: tuple[tuple[str, int], ...]
    pattern: Pattern
    softcap: float
    fill: float | None
    may_round: bool = field(default=False, kw_only=True)
    """Whether its factors come from quantized layers, so that 16 bits are enough for them."""

    @property
    def form(self) -> str | None:
        return _form_for(*(operand for role, operand in self.operands if role in ("query", "key", "value")))


@dataclass(frozen=True)
class AttentionBackward(Attention):
    @property
    def form(self) -> None:
        return None


@dataclass(frozen=True)
class StorePages:
    """It numbers its buffers by their names in `pages.h`, as the next does."""

    dtype: torch.dtype
    key: Strided
    value: Strided
    buffers: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class PagedAttention:
    query: Strided
    pool: Strided
    table: Shape
    value_dim: Size
    sight: Sight
    buffers: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Sort:
    """A sort. Its buffers are the keys, the sorted positions and scratch memory."""

    dtype: torch.dtype
    rows: Size
    length: Size
    descending: bool
    wanted: Size


@dataclass(frozen=True)
class Fourier:
    """It numbers its buffers by their names in `fourier.h`."""

    dtype: torch.dtype
    rows: Size
    length: Size
    kept: Size
    is_inverse: bool
    buffers: tuple[tuple[str, int], ...]


Product: TypeAlias = Matmul | Convolution | QuantizedProduct
OnPages: TypeAlias = StorePages | PagedAttention
Kernel: TypeAlias = (
    Loops | Pack | Product | Chain | Quantize | Dequantize | Attention | OnPages | Sort | PlainMatmul | Fourier
)


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Value, ...]
    """The first version of each value that it reads or writes."""
    written: tuple[Value, ...]
    work: Size
    """Roughly how many operations it does."""
    origin: SourceLine | None
    check: nodes.Check | None = None


ScheduleItem: TypeAlias = Launch | nodes.HostCall | nodes.ReadSize | nodes.LoopEnd | nodes.Return
