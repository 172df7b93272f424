"""The grammar of the IR.

A graph is a list of nodes in program order. A value is a typed array, whose layout the passes choose, until someone
outside the graph can see it and it is *pinned* to strides. Nothing broadcasts or promotes by itself.

Only `Scatter`, `StorePages` and `HostCall` write memory: they *overwrite* an operand and return its next version.
No later node may use the old one, so a pass cannot move a read past a write and leave a graph that verifies.

The nodes between a `Loop` and its `EndLoop` repeat. Only memory passes from one step to the next, or out of the loop,
and both ends count as writes to it. So the same rule keeps a read from moving into a loop that changes what it reads.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch

from lampwork.ir.attention import Pattern
from lampwork.ir.formats import Activations, Layout
from lampwork.ir.indexing import Index, dense_strides, memory_order
from lampwork.ir.pages import Sight
from lampwork.ir.sizes import Shape, Size, Symbol, product

Reduction = Literal["sum", "sum_of_squares", "product", "maximum", "minimum", "argmax", "argmin"]
COMBINERS: dict[Reduction, str] = {
    "sum": "add",
    "sum_of_squares": "add",
    "product": "mul",
    "maximum": "maximum",
    "minimum": "minimum",
    "argmax": "maximum",
    "argmin": "minimum",
}
"""The primitive that takes each step of a reduction."""

_WIDEST_PANEL = 32


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


@dataclass(eq=False, slots=True)
class Value:
    dtype: torch.dtype
    shape: Shape
    pinned: Shape | None = None
    innermost: int | None = None
    """A dimension to lay out last, if it is not pinned."""
    node: Node = field(init=False, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> Size:
        return product(self.shape)

    @property
    def bytes(self) -> Size:
        """How much memory the value takes if it is stored."""
        return self.node.bytes if isinstance(self.node, Pack) else self.elements * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        """The strides that the value has if it is stored."""
        if self.pinned is not None:
            return self.pinned
        return dense_strides(self.shape) if self.innermost is None else dense_strides(self.shape, self.order)

    @property
    def order(self) -> tuple[int, ...]:
        """Its dimensions in memory, outermost first."""
        if self.pinned is not None:
            return memory_order(self.pinned)
        return tuple(sorted(range(self.rank), key=lambda dimension: dimension == self.innermost))


@dataclass(eq=False)
class Node:
    operands: tuple[Value, ...] = field(default=(), kw_only=True)
    results: tuple[Value, ...] = field(default=(), kw_only=True)
    origin: SourceLine | None = field(default=None, kw_only=True)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def overwrites(self) -> tuple[tuple[Value, Value], ...]:
        """Each operand that this node writes to, with the result that takes over its memory."""
        return ()

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        """The operands that a hand-written kernel takes with no strides."""
        return ()


# ---- sources


@dataclass(eq=False)
class Input(Node):
    """The memory of an argument, as one axis from its first element to its last."""

    position: int
    is_consumed: bool = False
    """Whether the program lets go of it after its last use."""


@dataclass(eq=False)
class Empty(Node):
    """Memory that scatters will fill."""


@dataclass(eq=False)
class Constant(Node):
    number: bool | int | float


@dataclass(eq=False)
class Iota(Node):
    """`result[i] = formula(i)`, as int64."""

    formula: Size


# ---- one element at a time


@dataclass(eq=False)
class Elementwise(Node):
    """Applies one of `primitives.PRIMITIVES`. An operand has the result's shape, or none."""

    primitive: str


@dataclass(eq=False)
class View(Node):
    """`result[i] = source[index(i)]`: a reshape, transpose, slice, broadcast, window or flip."""

    index: Index


@dataclass(eq=False)
class Gather(Node):
    """`result[i] = source[index(i, positions[i]...)]`. The positions are further axes, and are in range."""

    index: Index


@dataclass(eq=False)
class Scatter(Node):
    """For each `i` in order, `base[index(i, positions[i]...)] = updates[i]`, or `combine` of the old and the new."""

    index: Index
    combine: str | None = None

    @property
    def overwrites(self) -> tuple[tuple[Value, Value], ...]:
        return ((self.operands[0], self.result),)


# ---- along the last axes


@dataclass(eq=False)
class Reduce(Node):
    """Folds away the operand's last axes, as many as the result lacks. NaN wins a comparison, then the first.

    The target chooses the type that it accumulates in, and a partial result may have that type.
    """

    reduction: Reduction
    is_wide: bool = False
    """Whether it must accumulate in the result's type, where that is wider than the operand's. A CPU always does."""


@dataclass(eq=False)
class Scan(Node):
    """`result[..., i] = primitive(result[..., i - 1], operand[..., i])`."""

    primitive: str


@dataclass(eq=False)
class Sort(Node):
    """The positions that sort the last axis, stably, with NaN as the greatest."""

    descending: bool
    wanted: Size = 0
    """If not 0, only this many of the first positions will be read."""

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands


@dataclass(eq=False)
class Fourier(Node):
    """The discrete Fourier transform of each row, with no scale. Without a second operand the rows are real.

    The results are the real and imaginary parts of the first so many frequencies.
    """

    is_inverse: bool

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands


# ---- tuned kernels; `targets/cpu/kernels/kernels.h` gives their operands' axes


@dataclass(eq=False)
class Matmul(Node):
    """`[outer, inner, rows, depth]` times `[outer, inner, depth, columns]`, as float32. A factor may be int8."""


@dataclass(eq=False)
class PlainMatmul(Node):
    """`[batch, rows, depth]` times `[batch, depth, columns]`, in float64, int64 or int32. Int8 gives int32."""


@dataclass(eq=False)
class Convolution(Node):
    """An input and a weight with three spatial axes, to float32. Zeros follow the input as far as is needed."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: Size

    @property
    def has_channels_last(self) -> bool:
        return self.result.innermost == 1


@dataclass(eq=False)
class Pack(Node):
    """A constant weight, in panels that only its kernel can read. A matmul takes one for its whole batch."""

    @property
    def bytes(self) -> Size:
        """The size of the packed weight, with enough padding for the widest instruction set."""
        depth, columns = self.result.shape[2:]
        return (depth + 1) * 4 * ((columns + _WIDEST_PANEL - 1) // _WIDEST_PANEL * _WIDEST_PANEL)


@dataclass(eq=False)
class Attention(Node):
    """Gives an output and its log-sum-exp. `ir/attention.py` has the formula."""

    roles: tuple[str, ...]
    """What each operand is, by its name in `kernels.h`."""
    pattern: Pattern
    softcap: float = 0.0
    fill: float | None = None
    """If given, it takes the place of each score that a boolean mask hides."""

    RESULTS: ClassVar[tuple[str, ...]] = ("output", "log_sum_exp")
    STRIDED: ClassVar[tuple[str, ...]] = ("query", "key", "value", "mask", "grad_output")

    @property
    def named(self) -> dict[str, Value]:
        return dict(zip(self.roles, self.operands, strict=True))

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return tuple(operand for role, operand in self.named.items() if role not in self.STRIDED)


@dataclass(eq=False)
class AttentionBackward(Attention):
    """Gives float32 gradients. It takes the forward pass's operands, its results, and their gradients."""

    RESULTS = ("grad_query", "grad_key", "grad_value", "grad_scores")


@dataclass(eq=False)
class StorePages(Node):
    """Writes to a pool its next operands: keys, values and their places. `ir/pages.py` has the layout."""

    @property
    def overwrites(self) -> tuple[tuple[Value, Value], ...]:
        return ((self.operands[0], self.result),)

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands[3:]


@dataclass(eq=False)
class PagedAttention(Node):
    """Takes queries, a pool, ends, lengths, a table and any sinks. `ir/pages.py` has the formula."""

    sight: Sight

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands[2:]


# ---- quantized weights, as bytes. A node's `scaling` operand is what `quantized.h` calls that


@dataclass(eq=False)
class Quantize(Node):
    """A weight `[outputs, channels, z, y, x]`, and any scaling, to bytes."""

    layout: Layout
    calibration: str = ""
    """Names bytes that a calibration has made already, which serve as long as the weight is the one it saw."""

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands[1:]


@dataclass(eq=False)
class Dequantize(Node):
    """Bytes, any scaling, and any list of rows that are in range, to float32 `[rows, channels * taps]`."""

    layout: Layout
    has_scaling: bool
    takes_rows: bool = False

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands


@dataclass(eq=False)
class Round(Node):
    """Activations `[rows, channels]`, and any scaling, to bytes."""

    activations: Activations

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands[1:]


class Windows(NamedTuple):
    """Which rows a convolution reads for each of its own. Both count the pixels of the whole batch."""

    batch: Size
    in_size: Shape
    out_size: Shape
    window: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


@dataclass(eq=False)
class QuantizedProduct(Node):
    """Rounded activations times a quantized weight, as float32 `[rows, outputs]`. Fixed rounding needs the scaling."""

    layout: Layout
    windows: Windows | None = None
    """None makes it a matmul."""
    expert: Size | None = None
    """If the weight's groups are experts, the one that this product takes."""

    @property
    def factor(self) -> Layout:
        """The layout of what it multiplies by."""
        return self.layout if self.expert is None else self.layout.of_one_group

    @property
    def reads_densely(self) -> tuple[Value, ...]:
        return self.operands


Product: TypeAlias = Matmul | Convolution | QuantizedProduct
"""The nodes whose kernels take an epilogue."""


# ---- control flow


@dataclass(eq=False)
class LoopEnd(Node):
    """Either end of a loop. Its operands are all that the body overwrites of what was made before the loop."""

    @property
    def overwrites(self) -> tuple[tuple[Value, Value], ...]:
        return tuple(zip(self.operands, self.results, strict=True))


@dataclass(eq=False)
class Loop(LoopEnd):
    """Repeats the nodes up to its `EndLoop`. A branch is a loop whose count is 0 or 1."""

    counter: Symbol
    count: Size | None
    """None repeats for as long as the first operand, a boolean scalar, is true."""


@dataclass(eq=False)
class EndLoop(LoopEnd):
    pass


# ---- effects


@dataclass(eq=False)
class Check(Node):
    """Ends the call with an error unless every element of its first operand is true.

    Any others are int64, and their elements at a place that fails are formatted into the message.
    """

    error: type[Exception]
    message: str


@dataclass(eq=False)
class ReadSize(Node):
    """Gives a symbol the value of an int64 scalar."""

    symbol: Symbol


@dataclass(frozen=True)
class Window:
    """A torch tensor that looks onto the memory of a pinned operand."""

    operand: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size
    conjugate: bool = False
    negative: bool = False
    is_whole: bool = False
    """Whether it is the operand's own tensor, rather than a view of that."""


@dataclass(frozen=True)
class Item:
    """The Python number in a pinned scalar operand."""

    operand: int


@dataclass(eq=False)
class HostCall(Node):
    """Calls a Python function, on arguments that hold `Window`s, `Item`s and sizes.

    The results are the next version of each `written` operand, then those leaves of what the function returns that are
    `kept`. Each symbol that it `learns` is one of their sizes.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    written: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    learns: tuple[Symbol, ...] = ()

    @property
    def overwrites(self) -> tuple[tuple[Value, Value], ...]:
        return tuple((self.operands[operand], self.results[n]) for n, operand in enumerate(self.written))


@dataclass(eq=False)
class Return(Node):
    """The last node. Its outputs are written as the arguments of a `HostCall` are."""

    outputs: tuple[Any, ...]
    saved: frozenset[int] = frozenset()
    """The operands that only a backward pass will see."""


class SymbolSource(NamedTuple):
    """Where a call gives a symbol's value: an argument that is a number, or one of a tensor's sizes or strides."""

    position: int
    attribute: Literal["value", "size", "stride"]
    dimension: int = 0


class WeightFormat(NamedTuple):
    format: str | None
    reason: str = ""
    """Why it stayed float."""


@dataclass
class Graph:
    nodes: list[Node]
    symbols: dict[Symbol, SymbolSource] = field(default_factory=dict)
    inputs_overlap: bool = False
    """Whether a write to one input may show in another."""
    constants: set[Value] = field(default_factory=set)
    """With frozen weights, the values that no call changes."""
    weight_formats: dict[int, WeightFormat] = field(default_factory=dict)
    """What quantizing made of the arguments that layers read, by position."""

    def copy(self) -> Graph:
        """A copy that passes may rewrite. It leaves out `constants` and `weight_formats`, which passes find."""
        values: dict[Value, Value] = {}
        copies = list(map(copy.copy, self.nodes))
        for node in copies:
            node.operands = tuple(values[operand] for operand in node.operands)
            for result in node.results:
                values[result] = Value(result.dtype, result.shape, result.pinned, result.innermost)
                values[result].node = node
            node.results = tuple(values[result] for result in node.results)
        return Graph(copies, self.symbols, self.inputs_overlap)

    def is_constant(self, node: Node) -> bool:
        """Whether it need run only once."""
        if isinstance(node, Check):
            return self.constants.issuperset(node.operands)
        return bool(node.results) and node.result in self.constants


def memory_owners(graph: Graph) -> dict[Value, Value]:
    """For each later version of a value, the first."""
    owners: dict[Value, Value] = {}
    for node in graph.nodes:
        for old, new in node.overwrites:
            owners[new] = owners.get(old, old)
    return owners


def enclosing_loops(graph: Graph) -> dict[Node, tuple[Loop, ...]]:
    """The loops that each node is inside, the outermost first."""
    found, loops = {}, tuple[Loop, ...]()
    for node in graph.nodes:
        loops = loops[:-1] if isinstance(node, EndLoop) else loops
        found[node] = loops
        loops = (*loops, node) if isinstance(node, Loop) else loops
    return found


def users_of(graph: Graph) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for operand in set(node.operands):
            users[operand].append(node)
    return users


def source_of(value: Value) -> Value:
    """What a view looks onto, or else the value itself."""
    return value.node.operands[0] if isinstance(value.node, View) else value
