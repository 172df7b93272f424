"""The five checks that the test kit and `lampwork check` make of a model."""

from __future__ import annotations

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lampwork.dispatch.api import compile
from lampwork.dispatch.blocks import compile_repeated_blocks, find_blocks
from lampwork.dispatch.dispatcher import reset
from lampwork.dispatch.recompiles import no_recompile
from lampwork.frontend.aten.fake_run import first_line
from lampwork.frontend.dynamo.records import Call
from lampwork.loading import load
from lampwork.offloading.api import offload
from lampwork.packaging.exporter import export
from lampwork.support import config
from lampwork.support.errors import ToolchainError
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.tools.diagnosis.comparison import compare, observe, tolerance_for

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]

# What an earlier run has stored, or a setting that turns compiling off, would let a check pass that should fail.
_ISOLATED = {"enabled": True, "cache": False, "job_id": None, "remote": None, "on_limit": "error"}


class CheckFailed(AssertionError):
    pass


class NotApplicable(Exception):
    """The model lacks what a check is about."""


@dataclass(frozen=True)
class Subject:
    build: Callable[[], Any]
    """Makes the model. Under one seed it must make the same."""
    calls: Sequence[Arguments]
    """Two, of the same sizes."""
    resized_calls: Sequence[Arguments] = ()
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    recompile_limit: int | None = 1
    """Graphs for one class of block. None allows one for each set of weight shapes."""
    tolerance: float | None = None


def run(check: Callable[[Subject, Any, Any], None], subject: Subject) -> None:
    """Raises `CheckFailed` or `NotApplicable`. A check gets two equal models, of which the second stays eager."""
    reset()
    try:
        with config.options(**_ISOLATED):
            check(subject, _built(subject), _built(subject))
    finally:
        reset()


def one_graph(subject: Subject, model: Any, twin: Any) -> None:
    _agrees_without_recompiling(subject, compile(model, fullgraph=True), twin, subject.calls, "The compiled model")


def repeated_blocks(subject: Subject, model: Any, twin: Any) -> None:
    try:
        blocks = find_blocks(_as_module(model))
    except ValueError:
        raise NotApplicable("the model has no repeated blocks") from None
    shapes = defaultdict(set)
    for block in blocks:
        shapes[type(block)].add(tuple(weight.shape for weight in block.parameters()))
    limit = subject.recompile_limit or max(map(len, shapes.values()))
    compile_repeated_blocks(model, fullgraph=True, recompile_limit=limit)
    _agrees_without_recompiling(subject, model, twin, subject.calls, "The model with compiled blocks")


def group_offload(subject: Subject, model: Any, twin: Any) -> None:
    if not list(_as_module(model).parameters()):
        raise NotApplicable("the model has no weights")
    with tempfile.TemporaryDirectory(prefix="lampwork-check-") as folder:
        with _failing("The model cannot be offloaded"):
            offload(model, onload_device=subject.device, directory=folder if subject.device.type == "cpu" else None)
        _agrees_without_recompiling(subject, compile(model), twin, subject.calls, "The offloaded model")


def dynamic_sizes(subject: Subject, model: Any, twin: Any) -> None:
    if len(subject.resized_calls) < 2:
        raise NotApplicable("there are no inputs of other sizes")
    fast = compile(model, fullgraph=True, dynamic=True)
    _agrees_without_recompiling(subject, fast, twin, subject.resized_calls, "The model with dynamic sizes")


def package(subject: Subject, model: Any, twin: Any) -> None:
    target = choose_instruction_set(config.resolve().cpu_target).name
    with tempfile.TemporaryDirectory(prefix="lampwork-check-") as folder, _failing("The model cannot be exported"):
        loaded = load(export(model, *subject.calls[0], path=Path(folder, "model.lwp"), targets=[target]))
    if isinstance(model, nn.Module):
        model.forward = loaded
    packaged = model if isinstance(model, nn.Module) else loaded
    _agrees_without_recompiling(subject, packaged, twin, subject.calls, "The package")


ALL = (one_graph, repeated_blocks, group_offload, dynamic_sizes, package)


def _agrees_without_recompiling(subject: Subject, fast: Any, twin: Any, calls: Sequence[Arguments], what: str) -> None:
    for number, (args, kwargs) in enumerate(calls, start=1):
        call = Call(twin, args, dict(kwargs))
        expected = observe(call)
        with _failing(f"{what} fails at call {number}"), no_recompile() if number > 1 else contextlib.nullcontext():
            actual = observe(call, fast)
        if difference := compare(actual, expected, tolerance_for(call, subject.tolerance)).difference:
            raise CheckFailed(f"{what} differs from eager at call {number}: {difference}")


@contextlib.contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except ToolchainError:  # no fault of the model's
        raise
    except Exception as error:
        raise CheckFailed(f"{what}: {first_line(error) or type(error).__name__}") from error


def _built(subject: Subject) -> Any:
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        return subject.build()


def _as_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise NotApplicable("the model is a function, not a module")
    return model
