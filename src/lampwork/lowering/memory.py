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
from lampwork.lowering.complex_pairs import COMPLEX, Complex, as_real, parts_of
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
    is_carried: bool = False
    """Whether a loop carries it, so that a write must go to the same memory."""
    parts: Complex | None = None
    """Until a complex tensor is written to, reads go to its two parts, so it need never be interleaved."""


class Storages:
    def __init__(self, builder: Builder, device: torch.device) -> None:
        self.builder, self.device = builder, device
        self.roots: dict[int, _Root] = {}

    def __contains__(self, ref: Ref) -> bool:
        return ref.storage in self.roots

    # ---- new storages

    def add_argument(self, position: int, ref: Ref, is_consumed: bool) -> None:
        memory = as_real(ref) if ref.dtype in COMPLEX else ref
        value = Array(memory.dtype, (span(memory.shape, memory.strides),), (1,))
        self.builder.append(nodes.Input(position, is_consumed), (), value)
        self.roots[ref.storage] = _Root(value, (1,), memory.offset, ref, is_argument=True)

    def define(self, ref: Ref, value: Array) -> None:
        """Gives a new storage its contents. Nothing else may have the value, which can be overwritten or pinned."""
        if ref.offset == 0 and dense_order(ref.shape, ref.strides) is not None:
            self.roots[ref.storage] = _Root(value, ref.strides, 0, ref)
        else:
            gapped = self.builder.empty(ref.dtype, (maximum(ref.offset + span(ref.shape, ref.strides), 0),))
            self.roots[ref.storage] = _Root(gapped, (1,), 0, ref)
            self.scatter(ref, value, lambda *index: index)

    def define_complex(self, ref: Ref, value: Complex) -> None:
        b, memory = self.builder, as_real(ref)
        parts = Complex(*(b.copy(b.broadcast(b.cast(one, memory.dtype), ref.shape)) for one in value))
        is_real = b.iota(memory.shape, lambda *at: at[-1]).eq(0)
        self.define(memory, is_real.select(*(b.reshape(one, (*ref.shape, 1)) for one in parts)))
        if self.root(ref).shape == memory.shape:
            self.roots[ref.storage].parts = parts

    def adopt_as_real(self, ref: Ref, value: Array) -> None:
        """Takes for a complex tensor that torch made a real view of the same memory."""
        root = self.roots[ref.storage]
        self.roots[ref.storage] = _Root(value, value.strides, 2 * root.start, as_real(root.first))

    # ---- reads and writes

    def is_plain(self, ref: Ref) -> bool:
        """Whether generated code can use the tensor."""
        root, ref = self.roots.get(ref.storage), as_real(ref) if ref.dtype in COMPLEX else ref
        stored = root.value.dtype if root else ref.dtype
        is_punned = stored != ref.dtype and not (
            {stored, ref.dtype} <= NUMBERS and stored.itemsize == ref.dtype.itemsize
        )
        return ref.dtype in NATIVE and not is_punned and ref.device == self.device

    def read(self, ref: Ref) -> Array:
        root = self.roots[ref.storage]
        source, index = root.value, self._locate(ref)
        if root.parts and index[-1] in (0, 1):
            source, index = root.parts.imag if index[-1] else root.parts.real, index[:-1]
        value = self.builder.view_at(source, ref.shape, index)
        value = value if value.dtype == ref.dtype else self.builder.bitcast(value, ref.dtype)
        return (-value.widen()).to(ref.dtype) if ref.negative else value

    def read_complex(self, ref: Ref) -> Complex:
        return Complex(*map(self.read, parts_of(ref)))

    def write(self, ref: Ref, value: Array) -> None:
        root = self.roots[ref.storage]
        value = self.builder.broadcast(value.to(ref.dtype), ref.shape)
        is_whole = (ref.dtype, ref.shape) == (root.value.dtype, root.value.shape)
        if is_whole and not (root.is_argument or root.is_carried) and self._locate(ref) == coordinates(ref.shape):
            root.value, root.parts = self.builder.copy(value), None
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
        root.parts = None
        root.value = builder.scatter(
            root.value, unshared(updates), lambda *at: compose(located, tuple(indexer(*at))), positions, combine
        )

    def _locate(self, ref: Ref) -> Index:
        if ref.device != self.device:
            raise Unlowerable(f"a kernel on {self.device} would use a tensor on {ref.device}")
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
            version = next((old for old, new in version.node.overwrites if new is version), version)
        is_whole = may_be_whole and ref == root.first and (root.is_argument or root.value.shape == ref.shape)
        is_whole = is_whole and (root.is_argument or (root.strides, root.start) == (ref.strides, ref.offset))
        offset = ref.offset - root.start * root.value.dtype.itemsize // ref.dtype.itemsize
        operand = operands.setdefault(root.value, len(operands))
        return nodes.Window(operand, ref.dtype, ref.shape, ref.strides, offset, ref.conjugate, ref.negative, is_whole)

    def root(self, ref: Ref) -> Array:
        return self.roots[ref.storage].value

    def keep_in_place(self, ref: Ref) -> None:
        self.roots[ref.storage].is_carried = True

    def replace_root(self, ref: Ref, value: Array) -> None:
        self.roots[ref.storage].value, self.roots[ref.storage].parts = value, None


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
