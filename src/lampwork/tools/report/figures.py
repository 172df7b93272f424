"""The geometry of the report's pictures, in pixels. The template draws them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lampwork.targets.listing import ListedStep, LiveRange
from lampwork.tools.report.ceilings import Ceilings

ROW, LANE = 24, 14
WIDTH, HEIGHT = 900, 300
"""The size of a plot, without its axes."""
_MOST_LANES = 24

# ---- the fused graph


class Tracks(NamedTuple):
    """Steps go down the page in the order that they run, and each result keeps to a lane until its last use."""

    centres: list[tuple[int, int]]
    paths: list[str]
    """For each step, the lines to those that read it."""
    width: int


def tracks(steps: Sequence[ListedStep]) -> Tracks:
    readers: list[list[int]] = [[] for _ in steps]
    for number, step in enumerate(steps):
        for earlier in step.after:
            readers[earlier].append(number)

    centres, busy_until = [], list[int]()
    for number, found in enumerate(readers):
        lane = next((lane for lane, end in enumerate(busy_until) if end <= number), len(busy_until))
        busy_until[lane : lane + 1] = [max(found, default=number)]
        centres.append((LANE * (min(lane, _MOST_LANES) + 1), ROW * number + ROW // 2))

    def path(number: int) -> str:
        (x, y), ends = centres[number], [centres[reader] for reader in readers[number]]
        bends = (f"M{x} {end - ROW}C{x} {end - 4} {x} {end} {to} {end}" for to, end in ends)
        return f"M{x} {y}V{ends[-1][1] - ROW}{''.join(bends)}" if ends else ""

    return Tracks(centres, list(map(path, range(len(steps)))), LANE * (min(len(busy_until), _MOST_LANES) + 2))


# ---- the memory plan


class Box(NamedTuple):
    live_range: LiveRange
    x: float
    y: float
    width: float
    height: float


class Floor(NamedTuple):
    boxes: list[Box]
    width: int
    bytes: int


def floor_plan(arena: Sequence[LiveRange], steps: int) -> Floor:
    """Steps go across, and addresses up. It grows wider rather than give a step less than three pixels."""
    size, width = max(one.offset + one.bytes for one in arena) or 1, max(WIDTH, 3 * steps)
    across, up = width / steps, HEIGHT / size
    places = (
        (
            one.first * across,
            HEIGHT - (one.offset + one.bytes) * up,
            (one.last + 1 - one.first) * across,
            one.bytes * up,
        )
        for one in arena
    )
    return Floor([Box(one, *(round(x, 1) for x in box)) for one, box in zip(arena, places, strict=True)], width, size)


# ---- the roofline


class Work(NamedTuple):
    kernel: str
    line: str
    operations: int
    bytes: int
    seconds: float
    """0 if it was not timed."""


class Dot(NamedTuple):
    work: Work
    x: float
    y: float
    radius: float


class Roofline(NamedTuple):
    ceilings: Ceilings
    roof: str
    dots: list[Dot]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


class _Decades:
    """A logarithmic axis that takes in some values."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self.least, self.most = math.floor(math.log10(min(values)) - 0.1), math.ceil(math.log10(max(values)) + 0.1)
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.least) / (self.most - self.least)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, unit: float) -> list[tuple[float, str]]:
        return [(self(10.0**power), f"{10.0**power / unit:g}") for power in range(self.least, self.most + 1)]


def roofline(kernels: Sequence[Work], ceilings: Ceilings) -> Roofline:
    """Operations a second, against operations a byte. A kernel that was not timed stands on the roof."""
    peak, bandwidth = ceilings
    kernels = [one for one in kernels if one.operations and one.bytes]
    intensities = [one.operations / one.bytes for one in kernels]
    rates = [
        one.operations / one.seconds if one.seconds else min(peak, intensity * bandwidth)
        for one, intensity in zip(kernels, intensities, strict=True)
    ]
    across = _Decades([*intensities, peak / bandwidth], 0, WIDTH)
    leftmost = 10.0**across.least
    up = _Decades([*rates, peak, leftmost * bandwidth], HEIGHT, 0)
    longest = max((one.seconds for one in kernels), default=0) or 1
    dots = [
        Dot(one, across(intensity), up(rate), round(4 + 12 * math.sqrt(one.seconds / longest), 1))
        for one, intensity, rate in zip(kernels, intensities, rates, strict=True)
    ]
    roof = f"M0 {up(leftmost * bandwidth)}L{across(peak / bandwidth)} {up(peak)}H{WIDTH}"
    return Roofline(ceilings, roof, dots, across.ticks(1), up.ticks(1e9))
