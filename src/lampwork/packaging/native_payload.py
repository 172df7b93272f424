"""The native backend's part of a package: a program in C, for each target."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lampwork.backends.base import Executable
from lampwork.backends.native import script
from lampwork.codegen import program as c_program
from lampwork.codegen.targets import Target
from lampwork.codegen.toolchain import KERNELS, build_library
from lampwork.compat import aten
from lampwork.compat.aten_calls import Unlowerable
from lampwork.compat.exported import Flattened
from lampwork.config import Options
from lampwork.driver import encoding
from lampwork.errors import PackageError
from lampwork.packaging import container
from lampwork.packaging.building import Built, build
from lampwork.packaging.interface import Layout, Payload, Stored, ports_of
from lampwork.packaging.tables import Tables, write_tables
from lampwork.stats import counters

_UNITS = 2
"""For each target. It does not follow the cores, so that equal inputs give equal bytes on any machine."""


def native_payload(flat: Flattened, call: Mapping[str, Any], targets: Sequence[Target], options: Options) -> Payload:
    try:
        built = build(flat, options)
    except Unlowerable as reason:
        raise PackageError(f"the model cannot be packaged, because {reason}") from reason
    counters.add("fallback_ops", len(built.fallback_ops))

    stored, members = Stored(flat, built.constants), dict[str, bytes]()
    tables = _tables(built, call, stored)
    needs = _describe_needs(built, members) if built.needs_torch else None
    members |= _libraries(built, write_tables(tables), targets, options)
    return Payload(stored, tables, members, len(built.plans), needs)


def _tables(built: Built, call: Mapping[str, Any], stored: Stored) -> Tables:
    expansion = built.expansion
    positions = range(len(built.symbols) + len(stored.tensors) - len(built.constants), expansion.arguments)
    refs = ((expansion.inputs[position], position in built.written) for position in positions)
    tensors = (Layout(ref.dtype, ref.shape, ref.strides, is_written) for ref, is_written in refs)
    inputs, outputs = ports_of(call, tensors, (Layout(ref.dtype, ref.shape) for ref in expansion.outputs))

    numbers = dict(zip(positions, (n for n, port in enumerate(inputs) if not port.is_number), strict=True))
    held = [position for position in expansion.all_inputs if position not in numbers]
    numbers |= {position: ~number for number, position in enumerate(held)}
    program = None if built.needs_torch else built.scripts[0]
    arguments = [numbers[position] for position in program.inputs] if program else []
    writes = not built.written.isdisjoint(held)
    return Tables(
        inputs, outputs, built.symbols, built.relations, stored.offsets, stored.size, writes, program, arguments
    )


def _describe_needs(built: Built, members: dict[str, bytes]) -> dict[str, Any]:
    """Adds the program's constants to the members."""
    constants: list[bytes] = []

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
    return {"operators": sorted(names), "constants": len(constants), "program": program}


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
