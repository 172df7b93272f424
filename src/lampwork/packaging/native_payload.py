"""Our own backends' part of a package: a program in C for each of the CPU's targets, or one for a GPU."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from lampwork.frontend.export.flattening import Flattened, require_unshared
from lampwork.ir.aten_calls import Unlowerable
from lampwork.packaging import container, placement
from lampwork.packaging.building import Planned, plan_function
from lampwork.packaging.interface import Function, FunctionPayload, Payload, PortLayout, Stored, ports_of
from lampwork.packaging.sharing import SharedWeights
from lampwork.packaging.tables import Tables, WeightPlaces, write_tables
from lampwork.packaging.tracing import weight_name
from lampwork.runtime import script, serialization
from lampwork.runtime.executable import Executable
from lampwork.support.config import Options
from lampwork.support.counters import counters
from lampwork.support.errors import PackageError, warn_of_performance
from lampwork.support.pytorch import aten
from lampwork.targets.base import Target
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.emitter import program as c_program
from lampwork.targets.cpu.instruction_sets import InstructionSet, instruction_sets_of_this_architecture, platform_of
from lampwork.targets.cpu.target import CpuTarget
from lampwork.targets.cpu.toolchain import build_library
from lampwork.targets.planning import Plan

_UNITS = 2
"""How many parts each program is compiled in. It is fixed, so that an export has the same bytes on any machine."""


class Source(NamedTuple):
    """A function as far as it is the same for every CPU."""

    plans: list[Plan]
    tables: str
    has_quantizer: bool


def native_payload(
    functions: Mapping[str, Function], options: Options, state: Collection[str] = ()
) -> tuple[Payload, list[Source]]:
    """The payload lacks its libraries, which `build_libraries` makes. `state` is what is known to be written."""
    scalings: dict[Tensor, str] = {}

    def plan(name: str) -> Planned:
        target = CpuTarget(options, instruction_sets_of_this_architecture()[-1])
        return _planned(functions[name].flat, target, options, state, scalings)

    plans = {name: plan(name) for name in functions}
    known, state = set(state), sorted({*state, *(name for one in plans.values() for name in one.state)})
    for name, (flat, _) in functions.items():
        if options.is_frozen and (set(state) - known - plans[name].state) & (flat.weights.keys() - plans[name].unread):
            plans[name] = plan(name)  # it took for a constant what another function writes
    given = {weight_name(name): weight for flat, _ in functions.values() for name, weight in flat.weights.items()}
    require_unshared(given, state := [name for name in state if name in given])

    weights = SharedWeights()
    orders = {name: weights.add(name, functions[name].flat, planned) for name, planned in plans.items()}
    stored = Stored(weights.tensors | {name: scaling for scaling, name in scalings.items()}, weights.unread)
    payload, sources = Payload(stored, {}, {}, weights.quantized, state, weights.forms), list[Source]()
    for name, planned in plans.items():
        tables = _tables(planned, functions[name].call, stored.places(orders[name], state), name)
        needs = _describe_needs(planned, payload.members) if planned.needs_torch else None
        if needs:
            warn_of_performance(f"the package will need torch to load, since it calls {', '.join(needs['operators'])}")
        first = sum(len(one.plans) for one in sources)
        payload.functions[name] = FunctionPayload(tables, orders[name], range(first, first + len(planned.plans)), needs)
        sources.append(Source(planned.plans, write_tables(tables), bool(weights.quantized) and not sources))
    return payload, sources


def triton_payload(flat: Flattened, call: Mapping[str, Any], options: Options) -> Payload:
    from lampwork.targets.triton.target import TritonTarget

    options, stored = dataclasses.replace(options, freeze=False), Stored(flat.weights)
    planned = _planned(flat, TritonTarget.on(placement.device_of(flat), options), options, (), {})
    tables = _tables(planned, call, stored.places(stored.tensors), container.ONLY_FUNCTION)
    members = placement.checking_members(container.TRITON_CHECKS, tables, options)
    needs = _describe_needs(planned, members) | {"triton": placement.describe_placement(flat)}
    return Payload(stored, {tables.name: FunctionPayload(tables, list(stored.tensors), needs=needs)}, members)


def _planned(
    flat: Flattened, target: Target, options: Options, state: Collection[str], scalings: dict[Tensor, str]
) -> Planned:
    try:
        planned = plan_function(flat, target, options, state, scalings)
    except Unlowerable as reason:
        raise PackageError(f"the model cannot be packaged, because {reason}") from reason
    counters.add("fallback_ops", len(planned.fallback_ops))
    return planned


def _tables(planned: Planned, call: Mapping[str, Any], places: WeightPlaces, name: str) -> Tables:
    expansion = planned.expansion
    positions = range(len(planned.symbols) + len(places.offsets) - len(planned.constants), expansion.arguments)
    refs = ((expansion.inputs[position], position in planned.written) for position in positions)
    tensors = (PortLayout(ref.dtype, ref.shape, ref.strides, is_written) for ref, is_written in refs)
    inputs, outputs = ports_of(call, tensors, (PortLayout(ref.dtype, ref.shape) for ref in expansion.outputs))

    numbers = dict(zip(positions, (n for n, port in enumerate(inputs) if not port.is_number), strict=True))
    held = [position for position in expansion.all_inputs if position not in numbers]
    numbers |= {position: ~number for number, position in enumerate(held)}
    program = None if planned.needs_torch else planned.programs[0].script
    arguments = [numbers[position] for position in program.inputs] if program else []
    writes = not planned.written.isdisjoint(held)
    return Tables(inputs, outputs, planned.symbols, planned.relations, places, writes, program, arguments, name)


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
    first = sum(name.startswith("constants/") for name in members)
    members |= {f"constants/{number}": blob for number, blob in enumerate(constants, first)}
    calls = (
        action.function
        for one in planned.programs
        for action in one.script.actions
        if isinstance(action, script.TorchCall)
    )
    names = {aten.name_of_target(getattr(one, "function", one)) or type(one).__name__ for one in calls}
    return {"operators": sorted(names), "first_constant": first, "constants": len(constants), "program": program}


def build_libraries(sources: Sequence[Source], targets: Sequence[InstructionSet], options: Options) -> dict[str, bytes]:
    """Returns them as members, with their source and the loader's."""
    members = {f"source/{path.name}": path.read_bytes() for path in c_files.find("*.h", "loader.c")}
    programs = [(plan, source if plan is source.plans[0] else None) for source in sources for plan in source.plans]
    jobs = {}
    with ThreadPoolExecutor(len(targets) * len(sources)) as pool:
        for target, (number, (plan, function)) in itertools.product(targets, enumerate(programs)):
            source, units = c_program.write_program(plan, target), []
            if function:
                own = *c_files.find("package.c"), *(c_files.QUANTIZER if function.has_quantizer else ())
                source, units = (
                    dataclasses.replace(source, support=tuple(dict.fromkeys(source.support + own))),
                    [function.tables],
                )
                members[f"source/tables{f'_{number}' if number else ''}.c"] = function.tables.encode()
            members[f"source/{target.name}/{number}.c"] = source.text.encode()
            members |= {f"source/{path.name}": path.read_bytes() for path in source.support}
            name = container.library_name(platform_of(target)[1], target.name, number)
            jobs[name] = pool.submit(
                build_library, units + source.units(_UNITS), target.flags, options, support=source.support
            )
    return members | {name: job.result().read_bytes() for name, job in jobs.items()}
