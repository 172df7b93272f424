"""Writes at positions that are data. Where two meet, the later wins or they add in order, as on one eager thread."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from lampwork.ir import nodes, training_operators  # noqa: F401  # it defines two operators
from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder, Indexer, Operand, PositionOperand, replaced
from lampwork.ir.indexing import unflatten
from lampwork.ir.primitives import HALVES
from lampwork.ir.sizes import Shape, Size, maximum
from lampwork.lowering.elementwise import floor_divide, require_representable
from lampwork.lowering.gathers import checked, out_of_bounds, spread, subscript, with_an_axis
from lampwork.lowering.memory import WriteTarget
from lampwork.lowering.promotion import equals
from lampwork.lowering.table import Declined, lowers, updates

_COMBINERS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_COMBINERS |= {"amax": "maximum", "amin": "minimum"}


def _both(*names: str) -> list[str]:
    """Each operator, and its form that works in place."""
    return [form for name in names for form in (name, "{}_{}{}".format(*name.partition(".")))]


def _along(target: WriteTarget, dimension: int) -> Indexer:
    return lambda *at: replaced(at[:-1], dimension, at[-1]) if target.shape else ()


def _size(target: WriteTarget, dimension: int) -> Size:
    return target.shape[dimension] if target.shape else 1


def _reduce_into(
    target: WriteTarget, values: Array, indexer: Indexer, position: PositionOperand, reduction: str, include_self: bool
) -> None:
    b, combine = values.builder, _COMBINERS[reduction]
    if reduction == "mean" and target.dtype == torch.bool:
        raise Declined
    dtype = values.widen().dtype
    totals = b.copy(target.read().widen())
    if not include_self:
        totals = b.scatter(
            totals, b.broadcast(b.cast(_neutral(combine, dtype), dtype), values.shape), indexer, [position]
        )
    totals = b.scatter(totals, values.widen(), indexer, [position], combine)
    if reduction == "mean":
        ones = b.broadcast(b.cast(1, dtype), values.shape)
        counts = b.scatter(b.full(include_self, dtype, target.shape), ones, indexer, [position], "add")
        counts = counts.eq(0).select(1, counts)
        totals = totals / counts if dtype.is_floating_point else floor_divide(totals, counts)
    target.write(totals)


def _neutral(combine: str, dtype: torch.dtype) -> float:
    if combine in ("add", "mul"):
        return combine == "mul"
    if dtype == torch.bool:
        return combine == "minimum"
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least if combine == "maximum" else most


# ---- an index for each element


def _elements(
    b: Builder, target: WriteTarget, dimension: int, index: Array, source: Operand
) -> tuple[Array, Indexer, PositionOperand]:
    index, size = with_an_axis(index), _size(target, dimension)
    require_representable(b, source, target.dtype)
    values = b.cast(source, target.dtype)
    values = b.view(values, index.shape, lambda *at: at[: values.rank])
    return values, _along(target, dimension), checked(index, size, RuntimeError, out_of_bounds(dimension, size))


@updates(*_both("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce"))
def scatter(
    b: Builder, target: WriteTarget, dimension: int, index: Array, source: Operand, reduction: str = ""
) -> None:
    if 0 not in index.shape:
        values, indexer, position = _elements(b, target, dimension, index, source)
        target.scatter(values, indexer, [position], _COMBINERS.get(reduction))


@updates(*_both("scatter_add"))
def scatter_add(b: Builder, target: WriteTarget, dimension: int, index: Array, source: Array) -> None:
    if target.dtype in HALVES:
        scatter_reduce(b, target, dimension, index, source, "sum", True)
    else:
        scatter(b, target, dimension, index, source, "add")


@updates(*_both("scatter_reduce.two"))
def scatter_reduce(
    b: Builder, target: WriteTarget, dimension: int, index: Array, source: Array, reduction: str, include_self: bool
) -> None:
    if 0 not in index.shape:
        _reduce_into(target, *_elements(b, target, dimension, index, source), reduction, include_self)


@updates(*_both("put"))
def put(b: Builder, target: WriteTarget, index: Array, source: Array, accumulate: bool) -> None:
    position = checked(index, target.read().elements, IndexError, "out of range: tried to access an index", wraps=True)
    values = b.reshape(source, index.shape)
    target.scatter(values, lambda *at: unflatten(at[-1], target.shape), [position], "add" if accumulate else None)


# ---- an index for each slice


def _slices(
    target: WriteTarget, dimension: int, index: Array, error: type[Exception], wraps: bool = False
) -> tuple[Shape, PositionOperand]:
    index, shape = with_an_axis(index), target.shape or (1,)
    dimension %= len(shape)
    rows, size = checked(index, shape[dimension], error, out_of_bounds(dimension, shape[dimension]), wraps)
    walked = replaced(shape, dimension, index.shape[0])
    return walked, (spread(rows, walked, dimension), size)


@updates(*_both("index_add"))
def index_add(b: Builder, target: WriteTarget, dimension: int, index: Array, source: Array, alpha: Operand) -> None:
    rank = len(target.shape)
    # Eager hands this case to `scatter_add`, whose error is another.
    scatters = rank > 1 and dimension % rank in (0, rank - 1) and index.dtype == torch.int64 and equals(alpha, 1)
    walked, position = _slices(target, dimension, index, RuntimeError if scatters else IndexError)
    values = b.broadcast(source if equals(alpha, 1) else source.widen() * b.cast(alpha, target.dtype).widen(), walked)
    if scatters and target.dtype in HALVES:
        _reduce_into(target, values, _along(target, dimension), position, "sum", True)
    else:
        target.scatter(values, _along(target, dimension), [position], "add")


@updates(*_both("index_copy"))
def index_copy(b: Builder, target: WriteTarget, dimension: int, index: Array, source: Array) -> None:
    walked, position = _slices(target, dimension, index, IndexError)
    target.scatter(b.broadcast(source, walked), _along(target, dimension), [position])


@updates(*_both("index_fill.int_Scalar", "index_fill.int_Tensor"))
def index_fill(b: Builder, target: WriteTarget, dimension: int, index: Array, value: Operand) -> None:
    require_representable(b, value, target.dtype)
    walked, position = _slices(target, dimension, index, IndexError, wraps=True)
    target.scatter(b.broadcast(b.cast(value, target.dtype), walked), _along(target, dimension), [position])


@updates(*_both("index_reduce"))
def index_reduce(
    b: Builder, target: WriteTarget, dimension: int, index: Array, source: Array, reduction: str, include_self: bool
) -> None:
    walked, position = _slices(target, dimension, index, IndexError)
    _reduce_into(target, b.broadcast(source, walked), _along(target, dimension), position, reduction, include_self)


@updates(*_both("index_put"), "_unsafe_index_put", "_index_put_impl_")
def index_put(
    b: Builder, target: WriteTarget, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: Any
) -> None:
    given = [(dimension, index) for dimension, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.elements == 1:
        old, value = target.read(), b.reshape(values, ()).to(target.dtype)
        new = (old.widen() + value.widen()).to(old.dtype) if accumulate else value
        target.write(spread(given[0][1], target.shape, given[0][0]).select(new, old))
        return
    # Torch's fake kernel compares no shapes, so no guard holds them together.
    if not any(index.dtype in (torch.bool, torch.uint8) for _, index in given):
        columns = itertools.zip_longest(*(reversed(index.shape) for _, index in given), fillvalue=1)
        block = tuple(functools.reduce(maximum, [size for size in sizes if size != 1] or [1]) for sizes in columns)[
            ::-1
        ]
        indices = [index and b.stretch(index, block) for index in indices]
    walked, positions, indexer = subscript(target.shape, indices)
    values = b.stretch(b.reshape(values, values.shape[max(values.rank - len(walked), 0) :]), walked)
    target.scatter(values, indexer, positions, "add" if accumulate else None)


@updates(*_both("masked_scatter"))
def masked_scatter(b: Builder, target: WriteTarget, mask: Array, source: Array) -> None:
    old = target.read()
    if 0 in source.shape:
        raise Declined
    mask = b.reshape(b.broadcast(mask, old.shape), (old.elements,))
    counts = b.emit(nodes.Scan("add"), (mask.to(torch.int64),), torch.int64, mask.shape)
    b.check(counts <= source.elements, RuntimeError, "Number of elements of source < number of ones in mask")
    b.check(b.cast(source.elements, torch.int64) > 0, RuntimeError, "the source of masked_scatter is empty")
    position = ((counts - 1).apply("maximum", 0), source.elements)
    taken = b.gather(source, mask.shape, [position], lambda _, at: unflatten(at, source.shape))
    target.write(b.reshape(mask, old.shape).select(b.reshape(taken, old.shape), old))


# ---- gradients


@updates("lampwork::accumulate_")
def accumulate(b: Builder, total: WriteTarget, term: Array, holds: Array) -> None:
    total.scatter(term.widen() + holds.select(total.read().widen(), -0.0), lambda *at: at)


def _rows(grad: Array, ids: Array, rows: Size, padding: Size) -> tuple[Array, Indexer, list[PositionOperand]]:
    """What an embedding's gradient adds, and where."""
    ids, _ = checked(ids, rows, IndexError, "index out of range in self")
    values = spread(ids.ne(padding), grad.shape, 0).select(grad.widen(), 0)
    return values, lambda *at: (at[-1], at[-2]), [(spread(ids, grad.shape, 0), rows)]


@updates("lampwork::accumulate_rows_")
def accumulate_rows(b: Builder, total: WriteTarget, grad: Array, ids: Array, rows: Size, padding: Size) -> None:
    total.scatter(*_rows(grad, ids, rows, padding), "add")


@lowers("embedding_dense_backward")
def embedding_backward(
    b: Builder, out: Ref, grad: Array, ids: Array, rows: Size, padding: Size, by_count: bool
) -> Array:
    values, indexer, positions = _rows(grad, ids, rows, padding)
    totals = b.scatter(b.full(0, values.dtype, out.shape), values, indexer, positions, "add")
    if not by_count:
        return totals
    ids, _ = checked(ids, rows, IndexError, "index out of range in self")
    ones = b.broadcast(b.cast(1, values.dtype), ids.shape)
    counts = b.scatter(b.full(0, values.dtype, (rows, 1)), ones, lambda *at: (at[-1], 0), [(ids, rows)], "add")
    return totals / counts.apply("maximum", 1)
