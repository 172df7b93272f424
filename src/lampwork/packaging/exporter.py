"""`export`, from top to bottom."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from lampwork.dispatch.backends.choice import backend_for
from lampwork.frontend.export import flattening
from lampwork.packaging import container, tracing
from lampwork.packaging.inductor_payload import inductor_payload
from lampwork.packaging.interface import describe_call, describe_port
from lampwork.packaging.native_payload import native_payload, triton_payload
from lampwork.quantization.recipe import with_recipe
from lampwork.support import config, progress
from lampwork.support.calls import Arguments
from lampwork.support.config import Options
from lampwork.support.errors import PackageError
from lampwork.support.phases import phase
from lampwork.support.version import VERSION
from lampwork.targets.cpu.instruction_sets import (
    InstructionSet,
    choose_instruction_set,
    instruction_sets_of_this_architecture,
)
from lampwork.targets.cpu.target import CpuTarget


def export(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    op_libraries: Sequence[str | os.PathLike[str]] = (),
    targets: Sequence[str] | None = None,
    calibration: Iterable[Arguments] | None = None,
    keep_float: str | Iterable[str] = (),
    **options: Any,
) -> str:
    """Writes a module, a function or an `ExportedProgram` as one file that `load` runs. Returns the path.

    args, kwargs: an example call. An `ExportedProgram` needs none.
    dynamic_shapes: which sizes may vary, as for `torch.export.export`.
    op_libraries: shared libraries of custom operators, to go in the package. They bind it to this version of torch.
    targets: the instruction sets to build for. By default `cpu_target` if that is set, or else all; but Inductor
        builds for one, by default this CPU's best.
    calibration, keep_float: as for `quantize`, with the option of that name.
    """
    destination, resolved = container.checked_path(path), config.resolve(**options)
    chosen = _targets(targets, resolved)
    _check_request(model, args, destination, dynamic_shapes, resolved)
    libraries = _operator_libraries(op_libraries)
    if resolved.backend in ("auto", "native"):
        for target in chosen:
            CpuTarget(resolved, target).warm_up(model)

    needs_module = isinstance(model, ExportedProgram) and (calibration is not None or keep_float)
    resolved = with_recipe(resolved, model.module() if needs_module else model, calibration, keep_float)
    with progress.showing(destination.name), phase("building"):
        with phase("tracing"):
            traced = tracing.trace(model, args, kwargs or {}, dynamic_shapes)
            flat = flattening.flatten(traced.program)
        call = describe_call(traced, flat)
        if (backend := _backend(flat, resolved)) == "triton":
            payload = triton_payload(flat, call, resolved)
        elif backend == "inductor":
            chosen = [choose_instruction_set(resolved.cpu_target) if targets is None else _only(chosen)]
            payload = inductor_payload(flat, call, chosen[0], resolved)
        else:
            payload = native_payload(flat, call, chosen, resolved)

    tables, needs = payload.tables, payload.needs
    manifest = call | {
        "lampwork": VERSION,
        "platform": [platform.system(), platform.machine()],
        "targets": [target.name for target in chosen],
        "libraries": payload.libraries,
        "symbols": len(tables.symbols),
        "inputs": list(map(describe_port, tables.inputs)),
        "outputs": list(map(describe_port, tables.outputs)),
        "weight_order": list(payload.stored.tensors),
        "weight_names": {tracing.weight_name(name): tracing.weight_name(first) for name, first in flat.names.items()},
        "zeros": {name: (place.dtype.name, place.shape) for name, place in payload.stored.zeros.items()},
        "quantized": payload.quantized,
        "writes_weights": tables.writes_weights,
        "torch": needs and {"version": str(torch.__version__), "operator_libraries": list(libraries), **needs},
    }
    container.write(destination, manifest, (libraries if needs else {}) | payload.members, payload.stored.contents())
    return os.fspath(path)


def _targets(names: Sequence[str] | None, options: Options) -> list[InstructionSet]:
    known = {target.name: target for target in instruction_sets_of_this_architecture()}
    if names is None:
        names = list(known) if options.cpu_target == "auto" else [options.cpu_target]
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= known.keys():
        raise ValueError(f"targets must be some of {', '.join(known)}, not {names!r}")
    return [target for name, target in known.items() if name in names]


def _only(targets: Sequence[InstructionSet]) -> InstructionSet:
    if len(targets) > 1:
        raise ValueError(f"the inductor backend builds for one target, not for {len(targets)}")
    return targets[0]


def _backend(flat: flattening.Flattened, options: Options) -> Any:
    others = ", ".join(str(device) for device in flat.devices if device.type != "cpu")
    if others and options.backend == "native":
        raise PackageError(f'the native backend runs on the CPU, and the model has tensors on {others}; use "auto"')
    if (backend := backend_for(list(flat.devices), options)) != "native" and options.quantize:
        raise PackageError("only the native backend, on the CPU, can quantize")
    return backend


def _check_request(model: Any, args: Any, destination: Path, dynamic_shapes: Any, options: Options) -> None:
    if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
        raise TypeError(f"export takes a module, a function or an ExportedProgram, not {model!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the example's arguments, not a {type(args).__name__}")
    if isinstance(model, ExportedProgram) and dynamic_shapes is not None:
        raise ValueError("an ExportedProgram has its dynamic shapes already")
    if options.backend not in ("auto", "native", "triton", "inductor"):
        raise ValueError(
            f"a package is built by the native backend, by triton or by inductor, not by {options.backend!r}"
        )
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {destination.parent} to write the package in")
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder")


def _operator_libraries(paths: Sequence[str | os.PathLike[str]]) -> dict[str, bytes]:
    members = {}
    for number, path in enumerate([paths] if isinstance(paths, str | os.PathLike) else paths):
        members[f"operators/{number}.so"] = Path(path).read_bytes()
        torch.ops.load_library(os.fspath(path))
    return members
