"""The inductor backend's part of a package: AOTInductor's library, which takes the weights as inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lampwork.frontend.export import flattening
from lampwork.frontend.export.flattening import Flattened, SizeSource
from lampwork.ir.sizes import Symbol, as_atom
from lampwork.packaging import container, sites
from lampwork.packaging.interface import Payload, PortLayout, Stored, ports_of
from lampwork.packaging.tables import Tables, is_plain_relation, write_tables
from lampwork.support.config import Options
from lampwork.support.errors import PackageError
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import InstructionSet
from lampwork.targets.cpu.toolchain import build_library
from lampwork.targets.inductor import aoti, aoti_hosting

# The checks share a file with the code that calls a native program. In a package that needs torch, it never does.
_NO_PROGRAM = """
int lw_run(const lw_host *host, void *context, lw_slot *slots, int threads) { return LW_HOST_FAILED; }
int lw_prepare(const lw_host *host, void *context, lw_slot *slots, int threads) { return LW_HOST_FAILED; }
"""


def inductor_payload(flat: Flattened, call: Mapping[str, Any], target: InstructionSet, options: Options) -> Payload:
    if options.quantize:
        raise PackageError("only the native backend, on the CPU, can quantize")
    device, stored, numbers = _device(flat), Stored(flat.weights), flattening.numbers_of(flat.graph)
    arguments, results = flattening.examples_of(flat.graph)
    first_weight, first_input = len(flat.sources), len(flat.sources) + len(flat.weights)
    symbols: dict[Symbol, SizeSource] = {}
    for example, source in zip(arguments, flat.sources, strict=False):
        if isinstance(symbol := as_atom(numbers.convert(example)), Symbol):
            symbols[symbol] = _narrowed(source)

    def layout(example: Tensor) -> PortLayout:
        shape, strides = (tuple(map(numbers.convert, one)) for one in (example.shape, example.stride()))
        return PortLayout(example.dtype, shape, strides)

    given, orders = (
        list(map(layout, arguments[first_input:])),
        list(map(aoti_hosting.order_of, arguments[first_input:])),
    )
    _, outputs = ports_of(call, given, map(layout, results))  # now, so that a refusal does not wait for the build
    with flattening.collecting_guards(flat.graph) as conditions:
        compiled = aoti.compile_ahead(flat.graph, target, device)
    flat.require_unshared(compiled.written)
    given = [one._replace(is_written=n in compiled.written) for n, one in enumerate(given, first_input)]
    inputs, _ = ports_of(call, given, map(layout, results))
    relations = conditions(numbers)
    if not all(is_plain_relation(one, symbols) for one in relations):
        raise PackageError(
            "the model holds under a condition on its dynamic sizes that is not in whole numbers, "
            "which the inductor backend cannot check; make those sizes static"
        )

    writes = not compiled.written.isdisjoint(range(first_weight, first_input))
    tables = Tables(inputs, outputs, symbols, relations, stored.places, writes, None, [])
    checks = build_library([write_tables(tables) + _NO_PROGRAM], (), options, support=c_files.find("package.c"))
    members = {f"source/{path.name}": path.read_bytes() for path in c_files.find("*.h", "loader.c")}
    members |= {
        container.INDUCTOR_CHECKS: checks.read_bytes(),
        container.INDUCTOR_LIBRARY: compiled.library,
        container.INDUCTOR_CALLS: compiled.calls,
    }
    described = {
        "device": device.type,
        "capability": torch.cuda.get_device_capability(device) if device.type == "cuda" else None,
        "cpu_features": compiled.features,
        "weight_devices": [one.device.type for one in arguments[first_weight:first_input]],
        "input_devices": [one.device.type for one in arguments[first_input:]],
        "input_orders": orders,
        "sites": list(map(sites.encode, compiled.sites)),
    }
    operators = sorted({site.operator.name().partition(".")[0] for site in compiled.sites})
    return Payload(stored, tables, members, needs={"operators": operators, "inductor": described})


def _device(flat: Flattened) -> torch.device:
    others = [device for device in flat.devices if device.type != "cpu"]
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise PackageError(f"a package runs on the CPU and one CUDA device, not on {', '.join(map(str, others))}")
    return others[0] if others else torch.device("cpu")


def _narrowed(source: SizeSource) -> SizeSource:
    """A symbol is passed as a length. Inductor's code divides by sizes, which it takes never to be 0."""
    return source._replace(least=max(source.least, source.offset, int(source.dimension >= 0)))
