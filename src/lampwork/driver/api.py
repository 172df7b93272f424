"""`compile` and `reset`."""

from __future__ import annotations

from typing import Any

import torch

from lampwork import config
from lampwork.backends.base import Executable
from lampwork.backends.eager import compile_eager
from lampwork.stats import counters


def compile(target: Any, *, fullgraph: bool = False, dynamic: bool | None = None, **keywords: Any) -> Any:
    options = config.resolve(**keywords)
    executables: list[Executable] = []

    def backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        if options.backend == "eager":
            executables.append(compile_eager(graph, example_inputs, options))
        else:
            from lampwork.backends.native import compile_native

            executables.append(compile_native(graph, example_inputs, options))
        counters.add("traces")
        counters.add("graphs")
        return executables[-1].run

    fast: Any = torch.compile(target, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    fast.executables = executables
    return fast


def reset() -> None:
    torch.compiler.reset()
