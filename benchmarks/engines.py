"""The ways of running a model that are compared. A peer joins with a function and a row of `ENGINES`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import exported_peers

Runner = Callable[..., Tensor]


@dataclass(frozen=True)
class Engine:
    title: str
    prepare: Callable[..., Runner]
    """Timed, together with the first call. A peer with a pool of its own gives it `torch.get_num_threads()`."""
    compiles: bool = True
    """Whether its first call is timed. That of an engine which needs an export is not comparable."""
    describe: Callable[[Runner], dict[str, int]] = lambda _: {}
    """What the engine says of its own program."""
    calibrates: bool = False
    """Whether `prepare` takes `calibration`, after the model and its inputs."""


def _eager(model: nn.Module, inputs: tuple[Tensor, ...]) -> Runner:
    return model


def _inductor(model: nn.Module, inputs: tuple[Tensor, ...]) -> Runner:
    # Inductor's own random numbers are not eager's, so with dropout its result could not be checked.
    drops = any(isinstance(module, nn.Dropout) and module.training for module in model.modules())
    return torch.compile(model, options={"fallback_random": True} if drops else None)


def _inductor_at_its_best(model: nn.Module, inputs: tuple[Tensor, ...]) -> Runner:
    import torch._inductor.config

    torch._inductor.config.freezing = True  # Dynamo reads it before it sees any options
    return torch.compile(model, options={"cpp_wrapper": True})


def _lampwork(model: nn.Module, inputs: tuple[Tensor, ...], **options: Any) -> Runner:
    import lampwork as lw

    is_whole = not hasattr(model, "breaks_the_graph")
    return lw.compile(model, fullgraph=is_whole, strict=is_whole, **options)


def _describe_lampwork(runner: Runner) -> dict[str, int]:
    import lampwork as lw

    report = lw.explain(runner)
    counts = {name: getattr(lw.counters, name) for name in ("traces", "cc_runs")}
    return {"kernels": report.kernels, "arena_bytes": report.arena_bytes, **counts}


ENGINES = {
    "eager": Engine("Eager", _eager, compiles=False),
    "inductor": Engine("Inductor", _inductor),
    "inductor-frozen": Engine("Inductor, frozen", _inductor_at_its_best, compiles=False),
    "onnxruntime": Engine("ONNX Runtime", exported_peers.onnx_runtime, compiles=False),
    "openvino": Engine("OpenVINO", exported_peers.openvino, compiles=False),
    "lampwork": Engine("Lampwork", _lampwork, describe=_describe_lampwork),
    "frozen": Engine("Frozen", functools.partial(_lampwork, freeze=True), False, _describe_lampwork),
    "dynamic": Engine("Dynamic", functools.partial(_lampwork, dynamic=True), False, _describe_lampwork),
    "int8": Engine("Int8", functools.partial(_lampwork, quantize="int8"), False),
    "calibrated": Engine("Int8, calibrated", functools.partial(_lampwork, quantize="int8"), False, calibrates=True),
    "onnxruntime-int8": Engine(
        "ONNX Runtime, int8", functools.partial(exported_peers.onnx_runtime, in_int8=True), False
    ),
    "openvino-int8": Engine("OpenVINO, int8", exported_peers.openvino, False, calibrates=True),
    # A control: the share of Lampwork's compile time and memory that is Dynamo's.
    "tracing": Engine("Tracing alone", functools.partial(_lampwork, backend="eager")),
}
REFERENCE = "eager"
SUBJECT = "lampwork"
EXPORTERS = ("onnxruntime", "openvino")
"""The faster of these on each workload is the peer to beat."""
USUAL = ("inductor", "inductor-frozen", *EXPORTERS, SUBJECT)
