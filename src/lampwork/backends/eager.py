"""Runs the captured graph in torch, operator by operator: for telling a fault of capture from one of the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lampwork.backends.base import Executable

if TYPE_CHECKING:
    from torch import fx

    from lampwork.config import Options


def compile_eager(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    _ = graph.code  # Dynamo puts off generating `forward` until someone asks for the code
    return Executable(graph.forward)
