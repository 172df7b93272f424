"""Writes a package's manifest. `docs/packages.md` says what each key means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lampwork.packaging.container import ONLY_FUNCTION
from lampwork.packaging.interface import Function, FunctionPayload, Payload, describe_port
from lampwork.packaging.tracing import weight_name
from lampwork.support.version import VERSION
from lampwork.targets.cpu.instruction_sets import InstructionSet, platform_of


def write_manifest(
    functions: Mapping[str, Function],
    payload: Payload,
    targets: Sequence[InstructionSet],
    operator_libraries: Sequence[str] = (),
) -> dict[str, Any]:
    def describe(part: FunctionPayload) -> dict[str, Any]:
        needs = {"version": str(torch.__version__), "operator_libraries": list(operator_libraries)}
        return {
            "first_library": part.libraries.start,
            "libraries": len(part.libraries),
            "symbols": len(part.tables.symbols),
            "inputs": list(map(describe_port, part.tables.inputs)),
            "outputs": list(map(describe_port, part.tables.outputs)),
            "weight_order": part.weight_order,
            "writes_weights": part.tables.writes_weights,
            "torch": part.needs and needs | part.needs,
        }

    described = {name: functions[name].call | describe(part) for name, part in payload.functions.items()}
    names = (pair for flat, _ in functions.values() for pair in flat.names.items())
    return (described[ONLY_FUNCTION] if list(described) == [ONLY_FUNCTION] else {"functions": described}) | {
        "lampwork": VERSION,
        **describe_targets(targets),
        "weight_names": {weight_name(name): weight_name(first) for name, first in names},
        "zeros": {name: (place.dtype.name, place.shape) for name, place in payload.stored.zeros.items()},
        "quantized": payload.quantized,
        "forms": payload.forms,
        "state": payload.state,
        "writes_weights": any(part.tables.writes_weights for part in payload.functions.values()),
    }


def describe_targets(targets: Sequence[InstructionSet]) -> dict[str, Any]:
    return {"platform": platform_of(targets[0]), "targets": [target.name for target in targets]}
