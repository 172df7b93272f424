"""The formats of quantized weights, and the bytes that each takes. `docs/internals/formats.md` draws them.

Packages and saved models hold these bytes, so a change to them needs a new `VERSION`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lampwork.ir.sizes import Size

Rounding = Literal["int8", "int16", "fixed"]
ROUNDINGS: tuple[Rounding, ...] = ("int8", "int16", "fixed")
"""How the activations that meet a weight are rounded, in the order of `lw_rounding`."""

VERSION = 1
PANEL, LINE = 16, 64
"""A panel is this many columns, and each of its lines has four bytes for each."""
LONGEST_BLOCK = 192


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    run: int
    """How many steps of four weights leave room to be summed in 16 bits, as an x86 CPU without VNNI must. A longer run
    is faster there, and costs the weights range. With 0 they keep it all, and the activations' pairs leave the room."""
    rounding: Rounding


INT8 = Format("int8", 8, 0, "int8")
INT8_WIDE = Format("int8 with 16-bit activations", 8, 0, "int16")
INT8_IN_RUNS = Format("int8 in runs", 8, 2, "int8")
INT8_FIXED = Format("int8 with fixed scales", 8, 2, "fixed")
INT4 = Format("int4", 4, 8, "int8")
FORMATS = (INT8, INT8_WIDE, INT8_IN_RUNS, INT8_FIXED, INT4)


class Activations(NamedTuple):
    """Rounded rows. Weights that agree on this can share them."""

    rounding: Rounding
    groups: int
    channels: int
    block: int

    @property
    def width(self) -> int:
        return self.groups * self.channels

    def bytes(self, rows: Size) -> Size:
        if self.rounding == "fixed":
            return rows * self.width + LONGEST_BLOCK  # a last block may reach past its row
        row = _round_up(_parts(self.channels, self.block) * (self.block + 4), LINE)
        return rows * (self.groups * row * (2 if self.rounding == "int16" else 1))


@dataclass(frozen=True)
class Layout:
    """A quantized weight whose floats were `[groups * columns, channels, taps]`."""

    format: Format
    groups: int
    columns: int
    channels: int
    taps: int

    def __str__(self) -> str:
        return f"{self.format.name}[{self.groups}, {self.columns}, {self.channels}, {self.taps}]"

    @property
    def is_rotated(self) -> bool:
        return self.format.rounding != "fixed"

    @functools.cached_property
    def block(self) -> int:
        """The steps of the depth that share a scale. It is the length that pads least, and then the nearest to 128."""
        if self.is_rotated:
            lengths = (128, 192, 96, 160, 64, *[32] * (self.channels <= 32))
            return min(lengths, key=lambda length: _round_up(self.channels, length))
        return min((128, 192, 96, 160, 64, 144, 112, 80, 48, 32, 16), key=self._cost_of_fixed)

    def _cost_of_fixed(self, length: int) -> int:
        """Ending a block takes about as long as 12 steps."""
        return _parts(self.channels * self.taps, length) * (length + 12 * (length < 128))

    @property
    def pitch(self) -> int:
        """The steps of the depth from one tap to the next."""
        return _round_up(self.channels, self.block) if self.is_rotated else self.channels

    @property
    def blocks(self) -> int:
        return _parts(self.taps * self.pitch, self.block)

    @property
    def header_lines(self) -> int:
        """Of a block: its scales, and for int4 its multipliers."""
        return 1 + (_parts(self.block, 128) if self.format.bits == 4 else 0)

    @property
    def bytes(self) -> int:
        lines = 1 + self.blocks * (self.header_lines + self.block * self.format.bits // 32)
        return LINE * (1 + self.groups * _parts(self.columns, PANEL) * lines)

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape of the floats, with a row for each output."""
        return self.groups * self.columns, self.channels * self.taps

    @property
    def weights(self) -> int:
        return self.groups * self.columns * self.channels * self.taps

    @property
    def of_one_group(self) -> Layout:
        return Layout(self.format, 1, self.columns, self.channels, self.taps)

    @property
    def activations(self) -> Activations:
        return Activations(self.format.rounding, self.groups, self.channels, self.block if self.is_rotated else 0)

    @property
    def words(self) -> tuple[int, ...]:
        """The fields of `lw_layout`, which the bytes also start with."""
        described = self.format.bits, self.format.run, ROUNDINGS.index(self.format.rounding)
        return VERSION, *described, self.groups, self.columns, self.channels, self.taps, self.block

    @classmethod
    def from_words(cls, words: Sequence[int]) -> Layout:
        layouts = (cls(one, *words[4:8]) for one in FORMATS if min(words[4:8]) > 0)
        if layout := next((one for one in layouts if one.words == tuple(words)), None):
            return layout
        raise ValueError("it is not a quantized weight in a format that this Lampwork knows")


def _parts(size: int, part: int) -> int:
    return -(-size // part)


def _round_up(size: int, part: int) -> int:
    return _parts(size, part) * part
