"""Torch's storages, as IR values.

Each storage has one root value. Reading a tensor is a view of the root, worked out from its strides, and writing to
one gives the root its next version. So every view operator is covered, and none needs a rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from lampwork.ir import nodes
from lampwork.ir.aten_calls import Ref, Unlowerable
from lampwork.ir.builder import Array, Builder, Indexer, PositionOperand
from lampwork.ir.indexing import Index, compose, coordinates, dense_order, span, unflatten
from lampwork.ir.nodes import Value
from lampwork.ir.primitives import NATIVE, NUMBERS
from lampwork.ir.sizes import Shape, Size, at_most, dot, maximum
from lampwork.lowering.table import Declined

_CACHED_VIEWS = 1 << 12


@dataclass
class _Root:
    value: Array
    strides: Shape
    start: Size
    """Where in the storage the value begins."""
    first: Ref
    """The tensor that the storage came with."""
    is_argument: bool = False


class Storages:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.roots: dict[int, _Root] = {}

    def __contains__(self, ref: Ref) -> bool:
        return ref.storage in self.roots

    # ---- new storages

    def add_argument(self, position: int, ref: Ref) -> None:
        (value,) = self.builder.append(
            nodes.Input(position), (), Array(ref.dtype, (span(ref.shape, ref.strides),), (1,))
        )
        self.roots[ref.storage] = _Root(value, (1,), ref.offset, ref, is_argument=True)

    def define(self, ref: Ref, value: Array) -> None:
        """Gives a new storage its contents. Nothing else may have the value, which can be overwritten or pinned."""
        if ref.offset == 0 and dense_order(ref.shape, ref.strides) is not None:
            self.roots[ref.storage] = _Root(value, ref.strides, 0, ref)
        else:
            gapped = self.builder.empty(ref.dtype, (maximum(ref.offset + span(ref.shape, ref.strides), 0),))
            self.roots[ref.storage] = _Root(gapped, (1,), 0, ref)
            self.scatter(ref, value, lambda *index: index)

    # ---- reads and writes

    def is_plain(self, ref: Ref) -> bool:
        """Whether generated code can use the tensor."""
        root = self.roots.get(ref.storage)
        stored = root.value.dtype if root else ref.dtype
        is_punned = stored != ref.dtype and not (
            {stored, ref.dtype} <= NUMBERS and stored.itemsize == ref.dtype.itemsize
        )
        return ref.dtype in NATIVE and not (ref.conjugate or ref.negative or is_punned)

    def read(self, ref: Ref) -> Array:
        root = self.roots[ref.storage]
        value = self.builder.view_at(root.value, ref.shape, self._locate(ref))
        return value if value.dtype == ref.dtype else self.builder.bitcast(value, ref.dtype)

    def write(self, ref: Ref, value: Array) -> None:
        root = self.roots[ref.storage]
        value = self.builder.broadcast(value.to(ref.dtype), ref.shape)
        is_whole = (ref.dtype, ref.shape) == (root.value.dtype, root.value.shape)
        if is_whole and not root.is_argument and self._locate(ref) == coordinates(ref.shape):
            root.value = self.builder.copy(value)
        else:
            self.scatter(ref, value, lambda *index: index)

    def scatter(
        self,
        ref: Ref,
        updates: Array,
        indexer: Indexer,
        positions: Sequence[PositionOperand] = (),
        combine: str | None = None,
    ) -> None:
        root, builder, located = self.roots[ref.storage], self.builder, self._locate(ref)
        if ref.dtype != root.value.dtype:
            if combine:
                raise Declined
            updates = builder.bitcast(updates, root.value.dtype)

        def unshared(value: Array) -> Array:
            return builder.copy(value) if value is root.value else value

        positions = [(unshared(value), limit) for value, limit in positions]
        root.value = builder.scatter(
            root.value, unshared(updates), lambda *at: compose(located, tuple(indexer(*at))), positions, combine
        )

    def _locate(self, ref: Ref) -> Index:
        root = self.roots[ref.storage]
        offset = ref.offset - root.start
        if root.is_argument and ref != root.first and 0 not in ref.shape:
            end = offset + span(ref.shape, ref.strides)
            if at_most(offset, -1) or at_most(root.value.shape[0] + 1, end):
                raise Unlowerable("a view reaches outside the argument that it is made from")
        return _locate(root.value.shape, root.strides, ref.shape, ref.strides, offset)

    # ---- what torch sees

    def expose(self, ref: Ref, operands: dict[Value, int], may_be_whole: bool = True) -> nodes.Window:
        """Pins a tensor's storage to torch's layout, and adds it to the operands of a node."""
        root = self.roots[ref.storage]
        version: Value = root.value
        while version.pinned is None:
            version.pinned = root.strides
            version = version.node.operands[0] if isinstance(version.node, nodes.Scatter) else version
        is_whole = may_be_whole and ref == root.first and (root.is_argument or root.value.shape == ref.shape)
        is_whole = is_whole and (root.is_argument or (root.strides, root.start) == (ref.strides, ref.offset))
        offset = ref.offset - root.start * root.value.dtype.itemsize // ref.dtype.itemsize
        operand = operands.setdefault(root.value, len(operands))
        return nodes.Window(operand, ref.dtype, ref.shape, ref.strides, offset, ref.conjugate, ref.negative, is_whole)

    def root(self, ref: Ref) -> Array:
        return self.roots[ref.storage].value

    def replace_root(self, ref: Ref, value: Array) -> None:
        self.roots[ref.storage].value = value


@lru_cache(_CACHED_VIEWS)
def _locate(root_shape: Shape, root_strides: Shape, shape: Shape, strides: Shape, offset: Size) -> Index:
    if (shape, strides, offset) == (root_shape, root_strides, 0):
        return coordinates(shape)
    address = offset + dot(coordinates(shape), strides)
    return unflatten(address, root_shape, dense_order(root_shape, root_strides))


@dataclass
class WriteTarget:
    """The tensor that an `updates` rule changes."""

    memory: Storages
    ref: Ref

    @property
    def dtype(self) -> torch.dtype:
        return self.ref.dtype

    @property
    def shape(self) -> Shape:
        return self.ref.shape

    def read(self) -> Array:
        """A snapshot, which stays usable after a write."""
        return self.memory.builder.copy(self.memory.read(self.ref))

    def write(self, value: Array) -> None:
        self.memory.write(self.ref, value)

    def scatter(
        self, updates: Array, indexer: Indexer, positions: Sequence[PositionOperand] = (), combine: str | None = None
    ) -> None:
        self.memory.scatter(self.ref, updates.to(self.dtype), indexer, positions, combine)
