"""Which backend compiles a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lampwork.dispatch.backends.eager import compile_eager
from lampwork.runtime.executable import Executable
from lampwork.support.config import Options
from lampwork.support.errors import UnsupportedError


def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    """A `Backend` that hands the graph to the one that the `backend` option and the graph's devices call for."""
    devices = _devices(graph)
    name = _suited_to(devices) if options.backend == "auto" else options.backend
    if options.quantize and name != "native":
        raise UnsupportedError(f"only the native backend, on the CPU, can quantize; this graph goes to {name!r}")
    if callable(name):
        return Executable(name(graph, list(example_inputs)))
    if name == "eager":
        return compile_eager(graph, example_inputs, options)
    if name == "inductor":
        from lampwork.targets.inductor.backend import compile_inductor

        return compile_inductor(graph, example_inputs, options)
    if others := devices - {"cpu"}:
        raise UnsupportedError(
            f"the native backend runs on the CPU, and this graph has tensors on {', '.join(sorted(others))}; "
            'use backend="auto"'
        )
    from lampwork.dispatch.backends.native import NativeBackend

    return NativeBackend(options).for_graph(graph, example_inputs)


def warm_up(options: Options) -> None:
    """Lets the backend start, in the background, on what it can do before it has a graph."""
    if options.backend == "native" or (options.backend == "auto" and not torch.cuda.is_initialized()):
        from lampwork.targets.cpu.target import CpuTarget

        CpuTarget(options).warm_up()


def _suited_to(devices: set[str]) -> str:
    if devices <= {"cpu"}:
        return "native"
    return "eager" if "meta" in devices else "inductor"


def _devices(graph: fx.GraphModule) -> set[str]:
    examples = (node.meta.get("example_value") for node in graph.graph.nodes)
    return {example.device.type for example in examples if isinstance(example, torch.Tensor)}
