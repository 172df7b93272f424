"""Inductor's entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx


def compile_with_inductor(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    compiled: Any = compile_fx(graph, list(example_inputs))
    return compiled  # type: ignore[no-any-return]
