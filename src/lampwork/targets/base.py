"""What the compiler asks of a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from lampwork.lowering.graphs import Abilities
from lampwork.runtime.executable import Run
from lampwork.schedule.costs import Costs
from lampwork.schedule.rewriter import Pass
from lampwork.schedule.scheduling import Schedule


@dataclass(frozen=True)
class Built:
    """A program, and what `explain` says of it."""

    program: Run
    source: str
    kernels: int
    arena_bytes: int
    listing: bytes


class Target(Protocol):
    abilities: Abilities
    costs: Costs
    first_passes: Sequence[Pass]
    """The passes that run before any weight is quantized."""
    passes: Sequence[Pass]
    frozen_passes: Sequence[Pass]
    """The passes that run last, when it is known which values are constant."""

    def build(self, schedule: Schedule) -> Built: ...
