"""`export`, from top to bottom."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from lampwork.dispatch.backends.choice import backend_for
from lampwork.frontend.export import flattening
from lampwork.packaging import container, tracing
from lampwork.packaging.container import ONLY_FUNCTION
from lampwork.packaging.inductor_payload import inductor_payload
from lampwork.packaging.interface import Function, describe_call
from lampwork.packaging.loaded import Package
from lampwork.packaging.manifest import write_manifest
from lampwork.packaging.native_payload import build_libraries, native_payload, triton_payload
from lampwork.packaging.sharing import unify_names
from lampwork.quantization.recipe import with_recipe
from lampwork.support import config, progress
from lampwork.support.calls import Arguments
from lampwork.support.config import Options
from lampwork.support.errors import PackageError
from lampwork.support.phases import phase
from lampwork.targets.cpu.instruction_sets import (
    InstructionSet,
    architecture,
    choose_instruction_set,
    instruction_sets_to_build,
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

    model: may also be a dict of functions that share their weights, by name. Each is an `ExportedProgram`, or a tuple
        of a module or function, its args and any kwargs. `dynamic_shapes` then goes by the same names.
    args, kwargs: an example call. An `ExportedProgram` needs none.
    dynamic_shapes: which sizes may vary, as for `torch.export.export`.
    op_libraries: shared libraries of custom operators, to go in the package. They bind it to this version of torch.
    targets: the instruction sets to build for. By default `cpu_target` if that is set, or else all of this
        architecture's; but Inductor builds for one, by default this CPU's best.
    calibration, keep_float: as for `quantize`, with the option of that name.
    """
    destination, resolved = container.checked_path(path), config.resolve(**options)
    chosen, examples = (
        instruction_sets_to_build(targets, resolved.cpu_target, resolved.glibc),
        _examples(model, args, kwargs or {}, dynamic_shapes),
    )
    _check_request(destination, resolved)
    libraries = _operator_libraries(op_libraries)
    if resolved.backend in ("auto", "native"):
        for target, example in itertools.product(chosen, examples.values()):
            CpuTarget(resolved, target).warm_up(example.model)

    if isinstance(model, Mapping) and (calibration is not None or keep_float):
        raise ValueError("calibration and keep_float are for one function; for several, call lw.quantize on the model")
    needs_module = isinstance(model, ExportedProgram) and (calibration is not None or keep_float)
    resolved = with_recipe(resolved, model.module() if needs_module else model, calibration, keep_float)
    with progress.showing(destination.name), phase("building"):
        with phase("tracing"):
            functions = {name: _trace(example) for name, example in examples.items()}
        backends = {_backend(one.flat, resolved) for one in functions.values()}
        if backends == {"native"}:
            unify_names({name: one.flat for name, one in functions.items()})
            payload, sources = native_payload(functions, resolved)
            payload.members |= build_libraries(sources, chosen, resolved)
        elif isinstance(model, Mapping):
            raise PackageError("only the native backend, on the CPU, can package several functions")
        elif resolved.glibc or chosen[0].architecture != architecture():
            raise PackageError("only the native backend can build for another architecture or glibc")
        elif backends == {"triton"}:
            payload = triton_payload(*functions[ONLY_FUNCTION], resolved)
        else:
            chosen = [choose_instruction_set(resolved.cpu_target) if targets is None else _only(chosen)]
            payload = inductor_payload(*functions[ONLY_FUNCTION], chosen[0], resolved)

    members = (libraries if any(one.needs for one in payload.functions.values()) else {}) | payload.members
    container.write(
        destination, write_manifest(functions, payload, chosen, list(libraries)), members, payload.stored.contents()
    )
    return os.fspath(path)


class _Example(NamedTuple):
    model: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None


def _examples(model: Any, args: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any) -> dict[str, _Example]:
    if not isinstance(model, Mapping):
        return {ONLY_FUNCTION: _checked(_Example(model, args, kwargs, dynamic_shapes))}
    if not model or args or kwargs:
        raise ValueError('several functions are given with their examples, as in {"step": (model.step, (ids,))}')
    if (
        not isinstance(shapes := {} if dynamic_shapes is None else dynamic_shapes, Mapping)
        or shapes.keys() - model.keys()
    ):
        raise ValueError(
            f"dynamic_shapes must be a dict by the functions' names, which are {', '.join(map(str, model))}"
        )
    examples = {}
    for name, given in model.items():
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_") or hasattr(Package, name):
            raise ValueError(f"{name!r} cannot name a function, which must be an attribute that a package lacks")
        if isinstance(given, tuple) and len(given) not in (2, 3):
            raise TypeError(f"{name} must be an ExportedProgram, or a tuple of a function, its args and any kwargs")
        example = _Example(*given) if isinstance(given, tuple) else _Example(given)
        examples[name] = _checked(example._replace(dynamic_shapes=shapes.get(name)))
    return examples


def _checked(example: _Example) -> _Example:
    model = example.model
    if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
        raise TypeError(f"export takes a module, a function or an ExportedProgram, not {model!r}")
    if not isinstance(example.args, tuple | list):
        raise TypeError(f"args must be a tuple of the example's arguments, not a {type(example.args).__name__}")
    if isinstance(model, ExportedProgram) and example.dynamic_shapes is not None:
        raise ValueError("an ExportedProgram has its dynamic shapes already")
    return example


def _trace(example: _Example) -> Function:
    traced = tracing.trace(example.model, example.args, example.kwargs or {}, example.dynamic_shapes)
    flat = flattening.flatten(traced.program)
    return Function(flat, describe_call(traced, flat))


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


def _check_request(destination: Path, options: Options) -> None:
    if options.backend not in ("auto", "native", "triton", "inductor"):
        raise ValueError(
            f"a package is built by the native backend, by triton or by inductor, not by {options.backend!r}"
        )
    container.require_writable(destination)


def _operator_libraries(paths: Sequence[str | os.PathLike[str]]) -> dict[str, bytes]:
    members = {}
    for number, path in enumerate([paths] if isinstance(paths, str | os.PathLike) else paths):
        members[f"operators/{number}.so"] = Path(path).read_bytes()
        torch.ops.load_library(os.fspath(path))
    return members
