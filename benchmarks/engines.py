"""The ways of running a model that are compared. A peer joins with a function and a row of `ENGINES`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Runner = Callable[..., Tensor]


@dataclass(frozen=True)
class Engine:
    title: str
    prepare: Callable[[nn.Module, tuple[Tensor, ...]], Runner]
    """Timed, together with the first call. A peer with a pool of its own gives it `torch.get_num_threads()`."""
    compiles: bool = True
    describe: Callable[[Runner], dict[str, int]] = lambda _: {}
    """What the engine says of its own program."""


def _eager(model: nn.Module, inputs: tuple[Tensor, ...]) -> Runner:
    return model


def _inductor(model: nn.Module, inputs: tuple[Tensor, ...]) -> Runner:
    # Inductor's own random numbers are not eager's, so with dropout its result could not be checked.
    drops = any(isinstance(module, nn.Dropout) and module.training for module in model.modules())
    return torch.compile(model, options={"fallback_random": True} if drops else None)


def _lampwork(model: nn.Module, inputs: tuple[Tensor, ...], backend: str = "native") -> Runner:
    import lampwork as lw

    return lw.compile(model, fullgraph=True, strict=True, backend=backend)


def _describe_lampwork(runner: Runner) -> dict[str, int]:
    import lampwork as lw

    report = lw.explain(runner)
    return {"kernels": report.kernels, "arena_bytes": report.arena_bytes, "cc_runs": lw.counters.cc_runs}


ENGINES = {
    "eager": Engine("Eager", _eager, compiles=False),
    "inductor": Engine("Inductor", _inductor),
    "lampwork": Engine("Lampwork", _lampwork, describe=_describe_lampwork),
    # A control: the share of Lampwork's compile time and memory that is Dynamo's.
    "tracing": Engine("Tracing alone", functools.partial(_lampwork, backend="eager")),
}
REFERENCE = "eager"
SUBJECT = "lampwork"
