"""Appends nodes to a graph, with the broadcasts and casts that the IR spells out."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, cast

import torch

from lampwork.ir import nodes
from lampwork.ir.indexing import LONGEST_INDEX, Index, compose, coordinates, flatten, unflatten
from lampwork.ir.nodes import Node, Reduction, SourceLine, Value
from lampwork.ir.primitives import HALVES, PRIMITIVES, convert_number, widened
from lampwork.ir.sizes import Expr, Shape, Size, Symbol, as_atom, at_most, complexity, minimum

PythonScalar: TypeAlias = bool | int | float | Expr
Operand: TypeAlias = "Array | PythonScalar"
Indexer: TypeAlias = Callable[..., Sequence[Size]]
"""Takes one coordinate for each axis, and returns the index to read or write."""

_MISMATCH = "shape mismatch: the sizes of two tensors do not fit together"


def _operator(primitive: str, swapped: bool = False) -> Callable[[Array, Operand], Array]:
    if swapped:
        return lambda array, other: array.builder.apply(primitive, other, array)
    return lambda array, other: array.builder.apply(primitive, array, other)


class Array(Value):
    """A value that knows its builder, so that formulas can be written with operators."""

    __slots__ = ("builder",)
    builder: Builder

    def apply(self, primitive: str, *others: Operand) -> Array:
        return self.builder.apply(primitive, self, *others)

    def to(self, dtype: torch.dtype) -> Array:
        return self.builder.cast(self, dtype)

    def widen(self) -> Array:
        return self.to(widened(self.dtype))

    def select(self, if_true: Operand, if_false: Operand) -> Array:
        return self.builder.select(self, if_true, if_false)

    def eq(self, other: Operand) -> Array:
        return self.apply("eq", other)

    def ne(self, other: Operand) -> Array:
        return self.apply("ne", other)

    def clamp(self, least: Operand, most: Operand) -> Array:
        return self.apply("maximum", least).apply("minimum", most)

    def __neg__(self) -> Array:
        return self.apply("neg")

    def __abs__(self) -> Array:
        return self.apply("abs")

    def __invert__(self) -> Array:
        return self.apply("not")

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")


class Builder:
    def __init__(self, symbols: Iterable[Symbol] = ()) -> None:
        self.nodes: list[Node] = []
        self.symbols = set(symbols)
        """The symbols that have a value so far."""
        self.origin: SourceLine | None = None
        self._numbers = itertools.count()
        self._outer_symbols: list[set[Symbol]] = []

    def append(self, node: Node, operands: Sequence[Array], *results: Array) -> tuple[Array, ...]:
        node.operands, node.results, node.origin = tuple(operands), results, self.origin
        for result in results:
            result.node, result.builder = node, self
        self.nodes.append(node)
        return results

    def emit(self, node: Node, operands: Sequence[Array], dtype: torch.dtype, shape: Sequence[Size]) -> Array:
        return self.append(node, operands, Array(dtype, tuple(shape)))[0]

    # ---- sources

    def empty(self, dtype: torch.dtype, shape: Sequence[Size]) -> Array:
        return self.emit(nodes.Empty(), (), dtype, shape)

    def iota(self, shape: Sequence[Size], formula: Callable[..., Size]) -> Array:
        """`result[i, j, ...] = formula(i, j, ...)`, as int64."""
        return self.emit(nodes.Iota(formula(*coordinates(tuple(shape)))), (), torch.int64, shape)

    def full(self, number: Operand, dtype: torch.dtype, shape: Sequence[Size]) -> Array:
        """A value of its own, which scatters may overwrite."""
        return self.copy(self.broadcast(self.cast(number, dtype), shape))

    # ---- elementwise

    def cast(self, operand: Operand, dtype: torch.dtype) -> Array:
        """Converts a value, or makes a scalar of a number."""
        if isinstance(operand, Expr):
            return self.cast(self.emit(nodes.Iota(operand), (), torch.int64, ()), dtype)
        if not isinstance(operand, Array):
            return self.emit(nodes.Constant(convert_number(operand, dtype)), (), dtype, ())
        if operand.dtype == dtype:
            return operand
        if torch.float32 not in (dtype, operand.dtype) and (dtype in HALVES or operand.dtype in HALVES):
            operand = self.cast(operand, torch.float32)
        return self.emit(nodes.Elementwise("cast"), (operand,), dtype, operand.shape)

    def bitcast(self, value: Array, dtype: torch.dtype) -> Array:
        return self.emit(nodes.Elementwise("bitcast"), (value,), dtype, value.shape)

    def copy(self, value: Array) -> Array:
        return self.emit(nodes.Elementwise("copy"), (value,), value.dtype, value.shape)

    def apply(self, primitive: str, *operands: Operand) -> Array:
        """Applies a primitive, with broadcasting. Numbers take the dtype of the values, which must agree."""
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Array))
        values = [operand if isinstance(operand, Array) else self.cast(operand, dtype) for operand in operands]
        return self._elementwise(primitive, values, torch.bool if PRIMITIVES[primitive].predicate else dtype)

    def select(self, condition: Array, if_true: Operand, if_false: Operand) -> Array:
        dtype = next(operand.dtype for operand in (if_true, if_false) if isinstance(operand, Array))
        return self._elementwise("select", (condition, self.cast(if_true, dtype), self.cast(if_false, dtype)), dtype)

    def _elementwise(self, primitive: str, operands: Sequence[Array], dtype: torch.dtype) -> Array:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        operands = [self.broadcast(operand, shape) if operand.rank else operand for operand in operands]
        return self.emit(nodes.Elementwise(primitive), operands, dtype, shape)

    # ---- views

    def view(self, source: Array, shape: Sequence[Size], indexer: Indexer) -> Array:
        """`result[i, j, ...] = source[indexer(i, j, ...)]`."""
        return self.view_at(source, tuple(shape), tuple(indexer(*coordinates(tuple(shape)))))

    def view_at(self, source: Array, shape: Shape, index: Index) -> Array:
        if isinstance(source.node, nodes.View):
            composed = compose(source.node.index, index)
            if complexity(*composed) <= LONGEST_INDEX:
                source, index = cast(Array, source.node.operands[0]), composed
        if shape == source.shape and index == coordinates(shape):
            return source
        return self.emit(nodes.View(index), (source,), source.dtype, shape)

    def reshape(self, value: Array, shape: Sequence[Size]) -> Array:
        shape = tuple(shape)
        if shape == value.shape:
            return value
        return self.view(value, shape, lambda *index: unflatten(flatten(index, shape), value.shape))

    def broadcast(self, value: Array, shape: Sequence[Size]) -> Array:
        """Also restates sizes that a guard has found equal, though their expressions differ.

        They are checked all the same, since some of torch's fake kernels compare nothing.
        """
        if tuple(shape) == value.shape:
            return value
        added = len(shape) - value.rank
        for size, wanted in zip(value.shape, shape[added:], strict=True):
            if size != 1 and 0 not in shape:
                self.require_equal(size, wanted)
        return self.view(
            value, shape, lambda *index: [0 if size == 1 else index[added + n] for n, size in enumerate(value.shape)]
        )

    def stretch(self, value: Array, shape: Shape) -> Array:
        """Broadcasts, where no guard has said which sizes are 1."""
        added = len(shape) - value.rank
        pairs = list(zip(value.shape, shape[added:], strict=True))
        for size, wanted in pairs:
            if size not in (1, wanted):
                actual = self.cast(size, torch.int64)
                self.check(actual.eq(1) | actual.eq(wanted), RuntimeError, _MISMATCH)
        return self.view(
            value,
            shape,
            lambda *index: [
                i if size == wanted else minimum(i, size - 1)
                for i, (size, wanted) in zip(index[added:], pairs, strict=True)
            ],
        )

    def permute(self, value: Array, order: Sequence[int]) -> Array:
        shape = [value.shape[dimension] for dimension in order]
        return self.view(value, shape, lambda *index: [index[order.index(n)] for n in range(value.rank)])

    def transpose(self, value: Array, first: int = -2, second: int = -1) -> Array:
        order = list(range(value.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(value, order)

    def narrow(self, value: Array, dimension: int, start: Size, length: Size) -> Array:
        shape = replaced(value.shape, dimension, length)
        return self.view(value, shape, lambda *index: replaced(index, dimension, index[dimension] + start))

    # ---- indexing by data

    def gather(
        self, source: Array, shape: Sequence[Size], positions: Sequence[PositionOperand], indexer: Indexer
    ) -> Array:
        """Like `view`, but the indexer also takes the element of each of `positions`, after the coordinates."""
        index, values = self._positioned(tuple(shape), positions, indexer)
        if not positions:
            return self.view_at(source, tuple(shape), index)
        return self.emit(nodes.Gather(index), (source, *values), source.dtype, shape)

    def scatter(
        self,
        base: Array,
        updates: Array,
        indexer: Indexer,
        positions: Sequence[PositionOperand] = (),
        combine: str | None = None,
    ) -> Array:
        """Overwrites `base`, which nothing may use afterwards, and returns its next version."""
        index, values = self._positioned(updates.shape, positions, indexer)
        result = Array(base.dtype, base.shape, base.pinned)
        return self.append(nodes.Scatter(index, combine), (base, updates, *values), result)[0]

    def overwrite(self, base: Array, values: Array) -> Array:
        """Scatters all the elements."""
        return self.scatter(base, self.broadcast(values.to(base.dtype), base.shape), lambda *at: at)

    def _positioned(
        self, shape: Shape, positions: Sequence[PositionOperand], indexer: Indexer
    ) -> tuple[Index, list[Array]]:
        index = indexer(*coordinates((*shape, *(limit for _, limit in positions))))
        return tuple(index), [self.broadcast(self.cast(value, torch.int64), shape) for value, _ in positions]

    # ---- reductions and checks

    def reduce(
        self,
        reduction: Reduction,
        value: Array,
        dimensions: Sequence[int],
        keep: bool = False,
        dtype: torch.dtype | None = None,
        is_wide: bool = False,
    ) -> Array:
        """Folds some dimensions away, or down to size 1 with `keep`. A position counts through all of them."""
        kept = [dimension for dimension in range(value.rank) if dimension not in dimensions]
        operand = self.permute(value, [*kept, *sorted(dimensions)])
        dtype = torch.int64 if reduction in ("argmax", "argmin") else dtype or value.dtype
        result = self.emit(nodes.Reduce(reduction, is_wide), (operand,), dtype, operand.shape[: len(kept)])
        if not keep:
            return result
        shape = [size if dimension in kept else 1 for dimension, size in enumerate(value.shape)]
        return self.view(result, shape, lambda *index: [index[dimension] for dimension in kept])

    def check(self, condition: Array, error: type[Exception], message: str, *details: Operand) -> None:
        shown = (self.broadcast(self.cast(detail, torch.int64), condition.shape) for detail in details)
        self.append(nodes.Check(error, message), (condition, *shown))

    def require_equal(self, size: Size, wanted: Size) -> None:
        if size != wanted:
            self.check(self.cast(size, torch.int64).eq(wanted), RuntimeError, _MISMATCH)

    def require_positive(self, size: Size, error: type[Exception], message: str) -> None:
        """Checks at run time a size that torch's tracing allows to be zero, though eager would refuse that."""
        if not at_most(1, size):
            self.check(self.cast(size, torch.int64) > 0, error, message)

    def bind(self, size: Size, scalar: Array) -> None:
        """Gives a new symbol the value of a scalar, or checks that any other size has it."""
        scalar = self.reshape(scalar, ()).to(torch.int64)
        if isinstance(symbol := as_atom(size), Symbol) and symbol not in self.symbols:
            self.append(nodes.ReadSize(symbol), (scalar,))
            self.symbols.add(symbol)
        else:
            self.check(scalar.eq(size), RuntimeError, f"a size that depends on data is not {size}, as it must be")

    def count(self, scalar: Array, hint: int = 64) -> Size:
        """A new symbol for a scalar that is not negative."""
        size = Symbol(f"c{next(self._numbers)}", 0, hint).expr
        self.bind(size, scalar)
        return size

    # ---- loops

    def begin_loop(self, count: Size | None, carried: Sequence[Array], counter: Symbol | None = None) -> list[Array]:
        """Returns the versions of what is carried that the body starts from."""
        loop = nodes.Loop(counter or self._new_counter(), count)
        self._outer_symbols.append(set(self.symbols))
        self.symbols.add(loop.counter)
        return self._pass_on(loop, carried)

    def end_loop(self, carried: Sequence[Array]) -> list[Array]:
        self.symbols = self._outer_symbols.pop()
        return self._pass_on(nodes.EndLoop(), carried)

    @contextlib.contextmanager
    def loop(self, count: Size | None, carried: list[Array]) -> Iterator[Size]:
        """Yields the counter. The block keeps in `carried` the latest version of each value, and so do both ends."""
        counter = self._new_counter()
        carried[:] = self.begin_loop(count, carried, counter)
        yield counter.expr
        carried[:] = self.end_loop(carried)

    def _new_counter(self) -> Symbol:
        return Symbol(f"t{next(self._numbers)}", 0, 0)

    def _pass_on(self, node: nodes.LoopEnd, carried: Sequence[Array]) -> list[Array]:
        return list(self.append(node, carried, *(Array(one.dtype, one.shape, one.pinned) for one in carried)))


PositionOperand: TypeAlias = tuple[Array, Size]
"""Integers, and the limit that they are known to stay below."""


def replaced(sizes: Sequence[Size], dimension: int, size: Size) -> Shape:
    result = list(sizes)
    result[dimension] = size
    return tuple(result)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dimension, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and (result[dimension] == 1 or isinstance(size, int)):
                result[dimension] = size
    return tuple(result)
