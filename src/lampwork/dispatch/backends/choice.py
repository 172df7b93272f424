"""Which backend compiles a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from lampwork.dispatch.backends.eager import compile_eager
from lampwork.ir.aten_calls import Unlowerable
from lampwork.runtime.executable import Executable
from lampwork.runtime.gradients import Backward, Builder, StoredGraph
from lampwork.support.config import Options, resolve
from lampwork.support.errors import UnsupportedError

if TYPE_CHECKING:
    from lampwork.targets.base import Target


def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    """A `Backend` that hands the graph to the one that the `backend` option and the graph's devices call for."""
    from lampwork.frontend.aten.fake_run import devices_of

    devices = devices_of(graph)
    name = backend_for(devices, options)
    if options.quantize and name != "native":
        raise UnsupportedError(f"only the native backend, on the CPU, can quantize; this graph goes to {name!r}")
    if callable(name):
        return Executable(name(graph, list(example_inputs)))
    if name == "eager":
        return compile_eager(graph, example_inputs, options)
    if name == "inductor":
        from lampwork.targets.inductor.backend import compile_inductor

        if graph.graph.find_nodes(op="call_function", target=torch.autograd.grad):
            raise Unlowerable("Inductor takes no call of the backward pass")
        return compile_inductor(graph, example_inputs, options)
    from lampwork.dispatch.backends.native import NativeBackend

    if name == "triton":
        options = dataclasses.replace(options, freeze=False)  # its kernels read weights best as they are
    return NativeBackend(options, target=own_target(devices, options)).for_graph(graph, example_inputs)


def _retrace(stored: StoredGraph) -> Builder:
    from lampwork.dispatch.backends.native import NativeBackend
    from lampwork.frontend.aten.fake_run import devices_of
    from lampwork.frontend.autodiff.stored_graphs import restored

    options = resolve(backend=stored.backend)
    with restored(stored) as (graph, inputs):
        return NativeBackend(options, target=own_target(devices_of(graph), options)).retrace(graph, inputs, stored)


Backward.retrace = _retrace


def backend_for(devices: Sequence[torch.device], options: Options) -> Any:
    """The `backend` option, with "auto" settled for tensors on these devices."""
    kinds = {device.type for device in devices}
    if options.backend != "auto":
        return options.backend
    if kinds <= {"cpu"}:
        return "native"
    return "eager" if "meta" in kinds else "inductor"


def own_target(devices: Sequence[torch.device], options: Options) -> Target:
    if backend_for(devices, options) == "triton":
        from lampwork.targets.triton.target import TritonTarget

        return TritonTarget.on(devices[0] if devices else torch.device("cpu"), options)
    if others := {device.type for device in devices} - {"cpu"}:
        raise UnsupportedError(
            f"the native backend runs on the CPU, and this graph has tensors on {', '.join(sorted(others))}; "
            'use backend="auto"'
        )
    from lampwork.targets.cpu.target import CpuTarget

    return CpuTarget(options)


def warm_up(model: object, options: Options) -> None:
    """Lets the backend start, in the background, on what it can do before it has a graph."""
    if options.backend == "native" or (options.backend == "auto" and not torch.cuda.is_initialized()):
        from lampwork.targets.cpu.target import CpuTarget

        CpuTarget(options).warm_up(model)
