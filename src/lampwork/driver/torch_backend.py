"""`torch.compile(model, backend="lampwork")`. Dynamo then dispatches, with torch's settings and our guards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lampwork import config
from lampwork.backends.eager import compile_eager
from lampwork.driver.recompiles import Ledger

if TYPE_CHECKING:
    from torch import fx


def torch_backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are Lampwork's, given as `torch.compile(..., options={"strict": True})`."""
    if mode not in (None, "default"):
        raise ValueError(f"mode={mode!r} is one of Inductor's; the lampwork backend has none")
    resolved = config.resolve(**(options or {}))
    if not resolved.enabled:
        return compile_eager(graph, example_inputs, resolved).run
    from lampwork.compat import dynamo_backend, dynamo_setup

    ledger = Ledger(resolved)
    ledger.admits("a function given to torch.compile", graphs=0, objection=None)
    if dynamo_backend.is_tracing():
        dynamo_backend.require_mends()
        run = dynamo_setup.compile_graph(ledger.compile_frame, graph, example_inputs)
    else:
        run = ledger.compile_frame(graph, example_inputs)
    ledger.traced()
    return run
