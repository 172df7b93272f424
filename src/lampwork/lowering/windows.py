"""Sliding windows, which pooling and convolution share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.ir.builder import Array, Operand
from lampwork.ir.sizes import Shape, Size, maximum
from lampwork.lowering.movement import pad


def per_axis(sizes: Sequence[Size] | Size, rank: int) -> Shape:
    """Torch takes one number for all the axes."""
    listed = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return listed * rank if len(listed) == 1 else listed


@dataclass(frozen=True)
class Windows:
    """Windows over the last axes of a tensor."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def of(rank: int, size: Sequence[Size], stride: Sequence[Size], *rest: Sequence[Size] | Size) -> Windows:
        return Windows(*(per_axis(sizes, rank) for sizes in (size, stride or size, *rest)))

    @property
    def rank(self) -> int:
        return len(self.size)

    def counts(self, extents: Sequence[Size]) -> Shape:
        """How many windows fit on each axis."""
        axes = zip(extents, self.size, self.stride, self.padding, self.dilation, strict=True)
        return tuple(
            (extent + 2 * margin - gap * (size - 1) - 1) // step + 1 for extent, size, step, margin, gap in axes
        )

    def padded_index(self, *index: Size) -> list[Size]:
        """Maps (leading axes, place in the window, window) to an index into the padded tensor."""
        leading, places, windows = index[: -2 * self.rank], index[-2 * self.rank : -self.rank], index[-self.rank :]
        axes = zip(places, windows, self.stride, self.dilation, strict=True)
        return [*leading, *(window * step + place * gap for place, window, step, gap in axes)]

    def _padded_shape(self, shape: Shape, counts: Shape) -> Shape:
        last = self.padded_index(*(size - 1 for size in (*self.size, *counts)))
        axes = zip(last, shape[-self.rank :], self.padding, strict=True)
        return (*shape[: -self.rank], *(maximum(end + 1, extent + margin) for end, extent, margin in axes))

    def unfold(self, x: Array, counts: Shape, fill: Operand = 0) -> Array:
        """A view as (leading axes, place in the window, which window)."""
        leading = x.shape[: -self.rank]
        padded = pad(x, (*[0] * len(leading), *self.padding), self._padded_shape(x.shape, counts), fill)
        return x.builder.view(padded, (*leading, *self.size, *counts), self.padded_index)

    def fold(self, patches: Array, shape: Shape) -> Array:
        """The adjoint of `unfold`: adds each element of each window to the place that it came from."""
        b, patches = patches.builder, patches.widen()
        zeros = b.full(0, patches.dtype, self._padded_shape(shape, patches.shape[-self.rank :]))
        totals = b.scatter(zeros, patches, self.padded_index, combine="add")
        margins = (*[0] * (len(shape) - self.rank), *self.padding)
        return b.view(totals, shape, lambda *index: [i + margin for i, margin in zip(index, margins, strict=True)])
