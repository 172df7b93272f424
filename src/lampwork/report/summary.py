"""`explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    graphs: int
    kernels: int
    fallback_ops: list[str]
    arena_bytes: int
    source: str


def explain(fast: Any) -> Report:
    built = fast.executables
    return Report(
        len(built),
        sum(one.kernels for one in built),
        [name for one in built for name in one.fallback_ops],
        max((one.arena_bytes for one in built), default=0),
        "\n".join(one.source for one in built),
    )
