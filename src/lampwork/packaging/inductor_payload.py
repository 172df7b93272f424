"""The inductor backend's part of a package: AOTInductor's library, which takes the weights as inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lampwork.frontend.export import flattening
from lampwork.frontend.export.flattening import Flattened, SizeSource
from lampwork.ir.sizes import Symbol, as_atom
from lampwork.packaging import container, placement, sites
from lampwork.packaging.interface import FunctionPayload, Payload, PortLayout, Stored, ports_of
from lampwork.packaging.tables import Tables, is_plain_relation
from lampwork.support.config import Options
from lampwork.support.errors import PackageError
from lampwork.targets.cpu.instruction_sets import InstructionSet
from lampwork.targets.inductor import aoti, aoti_hosting


def inductor_payload(flat: Flattened, call: Mapping[str, Any], target: InstructionSet, options: Options) -> Payload:
    device, stored, numbers = placement.device_of(flat), Stored(flat.weights), flattening.numbers_of(flat.graph)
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
    tables = Tables(inputs, outputs, symbols, relations, stored.places(stored.tensors), writes, None, [])
    members = placement.checking_members(container.INDUCTOR_CHECKS, tables, options)
    members |= {container.INDUCTOR_LIBRARY: compiled.library, container.INDUCTOR_CALLS: compiled.calls}
    described = placement.describe_placement(flat) | {
        "cpu_features": compiled.features,
        "input_orders": orders,
        "sites": list(map(sites.encode, compiled.sites)),
    }
    operators = sorted({site.operator.name().partition(".")[0] for site in compiled.sites})
    function = FunctionPayload(tables, list(stored.tensors), needs={"operators": operators, "inductor": described})
    return Payload(stored, {container.ONLY_FUNCTION: function}, members)


def _narrowed(source: SizeSource) -> SizeSource:
    """A symbol is passed as a length. Inductor's code divides by sizes, which it takes never to be 0."""
    return source._replace(least=max(source.least, source.offset, int(source.dimension >= 0)))
