"""Block sizes, chosen by rule. No choice here can change a result by more than rounding."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from lampwork.ir.sizes import Size, estimate
from lampwork.targets.triton.hardware import Hardware

_THREADS_IN_A_WARP = 32
_SMALLEST_DOT = 16
_LONGEST_HELD_ROW = 8192
"""A row up to this long stays in registers, and is read once for all its reductions."""


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    depth: int = 1
    stages: int = 1
    """How many steps of the main loop have their loads in flight."""


def power_of_two(number: int) -> int:
    """The least that is not smaller."""
    return 1 << max(number - 1, 0).bit_length()


def ceiling(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def _between(least: int, number: int, most: int) -> int:
    return max(least, min(power_of_two(number), most))


def expected(size: Size) -> int:
    """A size that varies may have been traced at its smallest."""
    return size if isinstance(size, int) else max(estimate(size), 1024)


def _warps(elements: int, each: int = 8) -> int:
    return _between(1, elements // (each * _THREADS_IN_A_WARP), 16)


# ---- generated loops


def for_elements(count: Size, hardware: Hardware) -> Tile:
    """Few elements are spread thinly, since their kernel's time is all latency."""
    block = _between(256, expected(count) // (2 * hardware.multiprocessors), 1024)
    block = min(block, power_of_two(expected(count)))
    return Tile(block, 1, min(_warps(block, 2), 4))


def for_transposing(rows: Size, columns: Size) -> Tile:
    width = _between(1, expected(columns), 32)
    height = _between(1, expected(rows), 1024 // width)
    return Tile(height, width, _warps(height * width))


def for_rows(rows: Size, length: Size, hardware: Hardware) -> Tile:
    """For reductions and scans along neighbours in memory."""
    width = power_of_two(length) if isinstance(length, int) and length <= _LONGEST_HELD_ROW else 0
    width = width or _between(128, estimate(length), 4096)
    height = _between(1, estimate(rows) // (4 * hardware.multiprocessors), max(2048 // width, 1))
    height = max(height, min(128 // width, power_of_two(expected(rows))))
    return Tile(height, width, _warps(height * width))


def for_columns(columns: Size, length: Size) -> Tile:
    """For reductions whose results are neighbours in memory."""
    height = _between(1, expected(columns), 32)
    width = _between(1, expected(length), 2048 // height)
    return Tile(height, width, _warps(height * width))


# ---- products


def for_product(batch: int, rows: int, columns: int, depth: int, itemsize: int, hardware: Hardware) -> Tile:
    """The tile that ends soonest, if a multiprocessor is bound by its loads or by its tensor cores."""

    def cycles(tile: tuple[int, int]) -> tuple[float, int]:
        height, width = tile
        programs = batch * math.ceil(rows / height) * math.ceil(columns / width)
        loading, multiplying = (height + width) * itemsize / 48, height * width / (2048 if height >= 64 else 512)
        return math.ceil(programs / hardware.multiprocessors) * max(loading, multiplying), programs

    sides = (16, 32, 64, 128) if itemsize == 2 else (16, 32, 64)
    height, width = min(itertools.product(sides, sides), key=cycles)
    step = _between(
        _SMALLEST_DOT, depth, min(256, 2 * power_of_two((16 << 10) // ((height + width) * itemsize * itemsize)))
    )
    stages = min(4, math.ceil(depth / step), hardware.shared_bytes // ((height + width) * step * itemsize))
    return Tile(height, width, 8 if height * width > 8192 else 4, step, max(stages, 1))


def for_one_row(batch: int, columns: int, depth: int, is_along_depth: bool, hardware: Hardware) -> Tile:
    """It only streams the weight, so it needs many loads in flight and no tensor cores."""
    width = _between(
        2 if is_along_depth else 16, batch * columns // (4 * hardware.multiprocessors), 16 if is_along_depth else 64
    )
    step = _between(16, depth, 4096 // width)
    return Tile(1, width, min(_warps(width * step), 4), step)


def for_depthwise(pixels: int, channels: int) -> Tile:
    width = _between(8, channels, 64)
    return Tile(_between(1, pixels, 1024 // width), width, 4)


# ---- attention: a program has some rows of its own, and steps through the columns


def for_attention(batch: int, rows: int, keys: int, dim: int, itemsize: int, hardware: Hardware) -> Tile:
    width_in_bytes = dim * itemsize
    height = 128 if itemsize == 2 and dim <= 128 else 64 if width_in_bytes <= 512 else 16
    height = min(height, _between(_SMALLEST_DOT, rows, height), 32 if itemsize == 4 else 128)
    while height > _SMALLEST_DOT and batch * math.ceil(rows / height) < hardware.multiprocessors:
        height //= 2
    width = _between(_SMALLEST_DOT, keys, 64 if itemsize == 2 and dim <= 128 else 32 if width_in_bytes <= 512 else 16)
    stages = (hardware.shared_bytes - 2 * height * width_in_bytes) // (2 * width * width_in_bytes)
    is_crowded = height * dim > 8192 or (height == 128 and hardware.capability < 90)
    return Tile(height, width, 8 if is_crowded else 4, dim, max(1, min(3, stages)))


def for_attention_gradients(rows: int, columns: int, dim: int, itemsize: int) -> Tile:
    height, width = (64, 32) if itemsize == 2 and dim <= 128 else (32, 16) if dim * itemsize <= 512 else (16, 16)
    height, width = _between(_SMALLEST_DOT, rows, height), _between(_SMALLEST_DOT, columns, width)
    return Tile(height, width, 4 if dim * itemsize <= 128 else 8, dim, 2 if dim * itemsize <= 256 else 1)
