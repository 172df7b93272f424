"""Our own backends' part of a package: a program in C for each of the CPU's targets, or one for a GPU."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lampwork.frontend.export.flattening import Flattened
from lampwork.ir.aten_calls import Unlowerable
from lampwork.packaging import container, placement
from lampwork.packaging.building import Planned, plan_package
from lampwork.packaging.interface import Payload, PortLayout, Stored, ports_of
from lampwork.packaging.tables import Tables, write_tables
from lampwork.runtime import script, serialization
from lampwork.runtime.executable import Executable
from lampwork.support.config import Options
from lampwork.support.counters import counters
from lampwork.support.errors import PackageError, warn_of_performance
from lampwork.support.pytorch import aten
from lampwork.targets.base import Target
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.emitter import program as c_program
from lampwork.targets.cpu.instruction_sets import InstructionSet
from lampwork.targets.cpu.target import CpuTarget
from lampwork.targets.cpu.toolchain import build_library

_UNITS = 2
"""How many parts each program is compiled in. It is fixed, so that an export has the same bytes on any machine."""


def native_payload(
    flat: Flattened, call: Mapping[str, Any], targets: Sequence[InstructionSet], options: Options
) -> Payload:
    planned = _planned(flat, CpuTarget(options, targets[0]), options)
    quantized, members = planned.quantized, dict[str, bytes]()
    scalings = {name: scaling for scaling, name in quantized.scalings.items()}
    stored = Stored(flat.weights | quantized.packed | planned.constants, planned.unread, scalings)
    tables = _tables(planned, call, stored)
    needs = _describe_needs(planned, members) if planned.needs_torch else None
    if needs:
        message = f"the package will need torch to load, since it calls {', '.join(needs['operators'])}"
        warn_of_performance(message)
    members |= _libraries(planned, write_tables(tables), targets, options)
    return Payload(stored, tables, members, len(planned.plans), needs, quantized.described)


def triton_payload(flat: Flattened, call: Mapping[str, Any], options: Options) -> Payload:
    from lampwork.targets.triton.target import TritonTarget

    options = dataclasses.replace(options, freeze=False)
    planned, stored = _planned(flat, TritonTarget.on(placement.device_of(flat), options), options), Stored(flat.weights)
    tables = _tables(planned, call, stored)
    members = placement.checking_members(container.TRITON_CHECKS, tables, options)
    needs = _describe_needs(planned, members) | {"triton": placement.describe_placement(flat)}
    return Payload(stored, tables, members, needs=needs)


def _planned(flat: Flattened, target: Target, options: Options) -> Planned:
    try:
        planned = plan_package(flat, target, options)
    except Unlowerable as reason:
        raise PackageError(f"the model cannot be packaged, because {reason}") from reason
    counters.add("fallback_ops", len(planned.fallback_ops))
    return planned


def _tables(planned: Planned, call: Mapping[str, Any], stored: Stored) -> Tables:
    expansion = planned.expansion
    positions = range(len(planned.symbols) + len(stored.tensors) - len(planned.constants), expansion.arguments)
    refs = ((expansion.inputs[position], position in planned.written) for position in positions)
    tensors = (PortLayout(ref.dtype, ref.shape, ref.strides, is_written) for ref, is_written in refs)
    inputs, outputs = ports_of(call, tensors, (PortLayout(ref.dtype, ref.shape) for ref in expansion.outputs))

    numbers = dict(zip(positions, (n for n, port in enumerate(inputs) if not port.is_number), strict=True))
    held = [position for position in expansion.all_inputs if position not in numbers]
    numbers |= {position: ~number for number, position in enumerate(held)}
    program = None if planned.needs_torch else planned.programs[0].script
    arguments = [numbers[position] for position in program.inputs] if program else []
    writes = not planned.written.isdisjoint(held)
    return Tables(inputs, outputs, planned.symbols, planned.relations, stored.places, writes, program, arguments)


def _describe_needs(planned: Planned, members: dict[str, bytes]) -> dict[str, Any]:
    """Adds the program's constants to the members."""
    constants: list[bytes] = []

    def add_constant(blob: bytes) -> int:
        constants.append(blob)
        return len(constants) - 1

    try:
        program = serialization.encode(Executable(planned.run), planned.programs.index, add_constant)
    except serialization.Unencodable as obstacle:
        raise PackageError(f"the model cannot be packaged, because {obstacle}") from None
    members |= {f"constants/{number}": blob for number, blob in enumerate(constants)}
    calls = (
        action.function
        for one in planned.programs
        for action in one.script.actions
        if isinstance(action, script.TorchCall)
    )
    names = {aten.name_of_target(getattr(one, "function", one)) or type(one).__name__ for one in calls}
    return {"operators": sorted(names), "constants": len(constants), "program": program}


def _libraries(planned: Planned, tables: str, targets: Sequence[InstructionSet], options: Options) -> dict[str, bytes]:
    """Builds the libraries. Returns them as members, with their source and the loader's."""
    members = {f"source/{path.name}": path.read_bytes() for path in c_files.find("*.h", "loader.c")}
    members["source/tables.c"] = tables.encode()
    jobs, own = {}, (*c_files.find("package.c"), *(c_files.QUANTIZER if planned.quantized.described else ()))
    with ThreadPoolExecutor(len(targets)) as pool:
        for target in targets:
            for number, plan in enumerate(planned.plans):
                source, units = c_program.write_program(plan, target), []
                if number == 0:
                    source, units = (
                        dataclasses.replace(source, support=tuple(dict.fromkeys(source.support + own))),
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
