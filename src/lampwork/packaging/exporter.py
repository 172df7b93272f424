"""`export`, from top to bottom."""

from __future__ import annotations

import dataclasses
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

import lampwork
from lampwork import config
from lampwork.backends.base import Executable
from lampwork.backends.native import script
from lampwork.codegen import program as c_program
from lampwork.codegen.targets import Target, targets_of_this_architecture
from lampwork.codegen.toolchain import KERNELS, build_library
from lampwork.compat import aten, exported, pytrees
from lampwork.compat.aten_calls import Unlowerable
from lampwork.config import Options
from lampwork.driver import encoding
from lampwork.errors import PackageError
from lampwork.packaging import container, tracing, trees, weights
from lampwork.packaging.building import Built, build
from lampwork.packaging.dtypes import BY_TAG, DTYPES, name_of
from lampwork.packaging.invocation import MOST_DIMENSIONS
from lampwork.packaging.tables import Port, Tables, write_tables
from lampwork.stats import counters

_UNITS = 2
"""For each target. It does not follow the cores, so that equal inputs give equal bytes on any machine."""


def export(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    op_libraries: Sequence[str | os.PathLike[str]] = (),
    targets: Sequence[str] | None = None,
    **options: Any,
) -> str:
    """Writes a module, a function or an `ExportedProgram` as one file that `load` runs. Returns the path.

    args, kwargs: an example call. An `ExportedProgram` needs none.
    dynamic_shapes: which sizes may vary, as for `torch.export.export`.
    op_libraries: shared libraries of custom operators, to go in the package. They bind it to this version of torch.
    targets: the instruction sets to build for. By default `cpu_target` if that is set, or else all.
    """
    destination, resolved = container.checked_path(path), config.resolve(**options)
    chosen = _targets(targets, resolved)
    _check_request(model, args, destination, dynamic_shapes, resolved)
    members = _operator_libraries(op_libraries)
    for target in chosen:
        c_program.prepare(target, resolved)

    traced = tracing.trace(model, args, kwargs or {}, dynamic_shapes)
    flat = exported.flatten(traced.program)
    try:
        built = build(flat, resolved)
    except Unlowerable as reason:
        raise PackageError(f"the model cannot be packaged, because {reason}") from reason
    counters.add("fallback_ops", len(built.fallback_ops))

    stored = {tracing.weight_name(name): weight for name, weight in flat.weights.items()} | built.constants
    header, places = weights.lay_out({name: _place(name, weight) for name, weight in stored.items()})
    manifest = _describe_call(traced, flat)
    tables = _tables(
        built, manifest, [places[name].start for name in stored], len(header) + sum(one.size for one in places.values())
    )
    manifest |= {
        "lampwork": lampwork.__version__,
        "platform": [platform.system(), platform.machine()],
        "targets": [target.name for target in chosen],
        "libraries": len(built.plans),
        "symbols": len(tables.symbols),
        "inputs": list(map(_describe_port, tables.inputs)),
        "outputs": list(map(_describe_port, tables.outputs)),
        "weight_order": list(stored),
        "weight_names": {tracing.weight_name(name): tracing.weight_name(first) for name, first in flat.names.items()},
        "writes_weights": tables.writes_weights,
        "torch": _describe_needs(built, members) if built.needs_torch else None,
    }
    members = (members if built.needs_torch else {}) | _libraries(built, write_tables(tables), chosen, resolved)
    container.write(destination, manifest, members, weights.contents(header, (stored[name] for name in places)))
    return os.fspath(path)


def _targets(names: Sequence[str] | None, options: Options) -> list[Target]:
    known = {target.name: target for target in targets_of_this_architecture()}
    if names is None:
        names = list(known) if options.cpu_target == "auto" else [options.cpu_target]
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= known.keys():
        raise ValueError(f"targets must be some of {', '.join(known)}, not {names!r}")
    return [target for name, target in known.items() if name in names]


def _check_request(model: Any, args: Any, destination: Path, dynamic_shapes: Any, options: Options) -> None:
    if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
        raise TypeError(f"export takes a module, a function or an ExportedProgram, not {model!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the example's arguments, not a {type(args).__name__}")
    if isinstance(model, ExportedProgram) and dynamic_shapes is not None:
        raise ValueError("an ExportedProgram has its dynamic shapes already")
    if options.backend not in ("auto", "native"):
        raise ValueError(f"a package is built by the native backend, not by {options.backend!r}")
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


def _place(name: str, weight: Tensor) -> weights.Place:
    if DTYPES.get(name_of(weight.dtype)) not in BY_TAG.values():
        raise PackageError(f"{name} is {weight.dtype}, which a package cannot hold")
    return weights.Place.of(weight)


def _describe_call(traced: tracing.Traced, flat: exported.Flattened) -> dict[str, Any]:
    spec = traced.program.call_spec
    args, kwargs = pytrees.describe(spec.in_spec, iter(flat.inputs))["children"]
    names = [*traced.positional[: len(args["keys"])], *kwargs["keys"]]
    return {
        "positional": traced.positional,
        "defaults": traced.defaults,
        "arguments": dict(zip(names, args["children"] + kwargs["children"], strict=True)),
        "results": pytrees.describe(spec.out_spec, iter(flat.outputs)),
    }


def _leaf_names(name: str, tree: trees.Tree) -> Iterator[tuple[str, bool]]:
    """Of each tensor or number, and whether it is a number."""
    if "tensor" in tree or "number" in tree:
        yield name, "number" in tree
    for key, child in zip(tree.get("keys", ()), tree.get("children", ()), strict=True):
        yield from _leaf_names(trees.child_name(name, tree, key), child)


def _tables(built: Built, manifest: Mapping[str, Any], weight_offsets: list[int], weights_bytes: int) -> Tables:
    expansion, first_weight = built.expansion, len(built.symbols)
    first_input = first_weight + len(weight_offsets) - len(built.constants)
    positions = iter(range(first_input, expansion.arguments))
    inputs: list[Port] = []
    numbers: dict[int, int] = {}
    for name, is_number in (leaf for item in manifest["arguments"].items() for leaf in _leaf_names(*item)):
        if is_number:
            inputs.append(Port(name, "int64", (), is_number=True))
            continue
        ref = expansion.inputs[position := next(positions)]
        numbers[position] = len(inputs)
        inputs.append(Port(name, name_of(ref.dtype), ref.shape, ref.strides, position in built.written))
    named_outputs = zip(_leaf_names("result", manifest["results"]), expansion.outputs, strict=True)
    outputs = [
        Port(name, name_of(ref.dtype), ref.shape, is_number=is_number) for (name, is_number), ref in named_outputs
    ]
    for port in (*inputs, *outputs):
        if port.dtype not in DTYPES or len(port.shape) > MOST_DIMENSIONS:
            raise PackageError(
                f"{port.name} is {port.dtype} of {len(port.shape)} dimensions, which a package cannot take"
            )

    held = [position for position in expansion.all_inputs if position not in numbers]
    numbers |= {position: ~number for number, position in enumerate(held)}
    program = None if built.needs_torch else built.scripts[0]
    arguments = [numbers[position] for position in program.inputs] if program else []
    writes = not built.written.isdisjoint(held)
    return Tables(
        inputs, outputs, built.symbols, built.relations, weight_offsets, weights_bytes, writes, program, arguments
    )


def _describe_port(port: Port) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in port.fixed_shape]
    return {
        "name": port.name,
        "dtype": port.dtype,
        "shape": shape,
        "is_written": port.is_written,
        "is_number": port.is_number,
    }


def _describe_needs(built: Built, members: dict[str, bytes]) -> dict[str, Any]:
    """Adds the program's constants to the members."""
    libraries, constants = list(members), list[bytes]()

    def add_constant(blob: bytes) -> int:
        constants.append(blob)
        return len(constants) - 1

    try:
        program = encoding.encode(Executable(built.run), built.libraries.index, add_constant)
    except encoding.Unencodable as obstacle:
        raise PackageError(f"the model cannot be packaged, because {obstacle}") from None
    members |= {f"constants/{number}": blob for number, blob in enumerate(constants)}
    calls = (action.function for one in built.scripts for action in one.actions if isinstance(action, script.Call))
    names = {aten.name_of_target(getattr(one, "function", one)) or type(one).__name__ for one in calls}
    needs = {"version": str(torch.__version__), "operators": sorted(names), "operator_libraries": libraries}
    return {**needs, "constants": len(constants), "program": program}


def _libraries(built: Built, tables: str, targets: Sequence[Target], options: Options) -> dict[str, bytes]:
    """With their source, and the loader's."""
    members = {f"source/{path.name}": path.read_bytes() for path in (*KERNELS.glob("*.h"), KERNELS / "loader.c")}
    members["source/tables.c"] = tables.encode()
    jobs = {}
    with ThreadPoolExecutor(len(targets)) as pool:
        for target in targets:
            for number, plan in enumerate(built.plans):
                source, units = c_program.write_program(plan, target), []
                if number == 0:
                    source, units = (
                        dataclasses.replace(source, support=(*source.support, KERNELS / "package.c")),
                        [tables],
                    )
                members[f"source/{target.name}/{number}.c"] = source.text.encode()
                members |= {f"source/{path.name}": path.read_bytes() for path in source.support}
                name, units = (
                    container.library_name(platform.machine(), target.name, number),
                    units + source.units(_UNITS),
                )
                jobs[name] = pool.submit(build_library, units, target.flags, options, support=source.support)
    return members | {name: job.result().read_bytes() for name, job in jobs.items()}
