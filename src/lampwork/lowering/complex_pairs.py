"""Complex tensors. The IR has none: each is a pair of real values, and its memory has a last axis for the two."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from lampwork.ir.aten_calls import Ref
from lampwork.ir.builder import Array, Builder

COMPLEX = frozenset({torch.complex64, torch.complex128})


@dataclass(frozen=True)
class Complex:
    real: Array
    imag: Array

    @classmethod
    def of(cls, b: Builder, x: Any, dtype: torch.dtype) -> Complex:
        """Any tensor or number, with parts of this dtype."""
        real, imag = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
        real = b.cast(real, dtype)
        return cls(real, b.broadcast(b.cast(imag, dtype), real.shape))

    def __iter__(self) -> Any:
        return iter((self.real, self.imag))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """By Smith's method, which squares nothing and so cannot overflow early."""
        (a, b), (c, d) = self, other
        is_wide = abs(c) >= abs(d)
        major, minor = is_wide.select(c, d), is_wide.select(d, c)
        ratio = major.eq(0).select(0, minor / major)
        scale = 1 / major.eq(0).select(0, major + minor * ratio)
        real, imag = is_wide.select(a + b * ratio, a * ratio + b), is_wide.select(b - a * ratio, b * ratio - a)
        return Complex(real * scale, imag * scale)

    def __abs__(self) -> Array:
        return self.real.apply("hypot", self.imag)

    def select(self, condition: Array, other: Complex) -> Complex:
        """Itself where the condition holds, and elsewhere the other."""
        return Complex(condition.select(self.real, other.real), condition.select(self.imag, other.imag))


def as_real(ref: Ref) -> Ref:
    """The memory of a complex tensor, as `view_as_real` shows it."""
    strides = (*(2 * stride for stride in ref.strides), 1)
    return Ref(ref.storage, ref.dtype.to_real(), (*ref.shape, 2), strides, 2 * ref.offset, device=ref.device)


def parts_of(ref: Ref) -> tuple[Ref, Ref]:
    whole = as_real(ref)
    real = dataclasses.replace(whole, shape=ref.shape, strides=whole.strides[:-1], negative=ref.negative)
    return real, dataclasses.replace(real, offset=real.offset + 1, negative=ref.negative != ref.conjugate)
