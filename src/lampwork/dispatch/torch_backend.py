"""`torch.compile(model, backend="lampwork")`. Dynamo then dispatches, with torch's settings and our guards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from lampwork.dispatch.backends.eager import compile_eager
from lampwork.dispatch.recompiles import CompileLog
from lampwork.support import config

_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
"""They choose among Inductor's settings, and change nothing here. Libraries pass them by default."""


def torch_backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are Lampwork's, given as `torch.compile(..., options={"strict": True})`."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of torch.compile's, not {mode!r}")
    resolved = config.resolve(**(options or {}))
    if not resolved.enabled:
        return compile_eager(graph, example_inputs, resolved).run
    from lampwork.frontend.dynamo import setup, under_torch_compile

    log = CompileLog(resolved)
    log.admits("a function given to torch.compile", graphs=0, failure=None)
    if under_torch_compile.is_tracing():
        under_torch_compile.require_fixes()
        run = setup.compile_graph(log.compile_frame, graph, example_inputs)
    else:
        run = log.compile_frame(graph, example_inputs)
    log.traced()
    return run
