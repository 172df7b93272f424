"""A compiled graph, as a backend returns it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import fx

from lampwork.support.config import Options

Run: TypeAlias = Callable[..., Sequence[Any]]
"""Takes a value for each placeholder of a graph and returns its outputs."""

UNGUARDED = "lampwork_unguarded"
"""A key of a placeholder's `meta`, which says that its tensor may not be laid out as its example is."""


@dataclass(frozen=True)
class Executable:
    """A compiled graph, and what `explain` and the counters say about it."""

    run: Run
    kernels: int = 0
    fallback_ops: tuple[str, ...] = ()
    """The built-in operators that run in torch, once for each use."""
    source: str = ""
    arena_bytes: int = 0
    """Memory for intermediate values, at the sizes that were traced."""
    is_faithful: bool = True
    """False if an output may not be laid out as its example is, which a native piece after it would need to know."""
    pieces: int = 1
    capturable_pieces: int = 1
    piece_compilations: int = 1
    listings: tuple[bytes, ...] = field(default=(), metadata={"key": "anatomies"})
    """The packed `Listing` of each native program."""
    written: frozenset[int] | None = None
    """The positions of the arguments that it writes to, if the backend says."""
    weights: tuple[tuple[str, str | None, str], ...] = ()
    """If any is to be quantized: the name of each, its format or None, and why it stayed float."""
    custom_ops: tuple[str, ...] = ()
    obstacles: tuple[tuple[str, str], ...] = ()
    """For each part of the graph that runs in torch: why, and at which line."""
    library_ops: tuple[str, ...] = ()
    """The operators that go through torch to a GPU's libraries, once for each use."""


class NeedsTracing(Exception):
    """A graph that was loaded cannot take this call, and has done nothing. One that is traced can."""


Backend: TypeAlias = Callable[[fx.GraphModule, Sequence[Any], Options], Executable]
"""Compiles a graph while Dynamo is still tracing it, so that any shape guard added here is kept."""
