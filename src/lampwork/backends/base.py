"""What a backend is: a function from an FX graph to something that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import fx

    from lampwork.config import Options


@dataclass(frozen=True)
class Executable:
    """A compiled graph, and what `explain` says about it."""

    run: Callable[..., Sequence[Any]]
    """Takes a value for each placeholder of the graph and returns its outputs."""
    kernels: int = 0
    fallback_ops: tuple[str, ...] = ()
    """The built-in operators that run in torch, once for each use."""
    source: str = ""
    arena_bytes: int = 0
    """Memory for intermediate values, at the sizes that were traced."""


class Backend(Protocol):
    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
        """Compiles a graph while Dynamo is still tracing it, so that any shape guard added here is kept."""
