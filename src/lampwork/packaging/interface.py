"""What every package says about its inputs and outputs, whichever backend builds it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lampwork.frontend.export import flattening
from lampwork.ir.sizes import Shape
from lampwork.packaging import tracing, trees
from lampwork.packaging.invocation import MOST_DIMENSIONS
from lampwork.packaging.tables import Port, Tables
from lampwork.support import safetensors
from lampwork.support.dtypes import DTYPES, name_of
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import pytrees


class PortLayout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape = ()
    is_written: bool = False


class Stored:
    """The weights, in the order that the program takes them, and their places in the file."""

    def __init__(self, flat: flattening.Flattened, constants: Mapping[str, Tensor]) -> None:
        self.tensors = {tracing.weight_name(name): weight for name, weight in flat.weights.items()} | dict(constants)
        for name, weight in self.tensors.items():
            if not safetensors.can_hold(weight):
                raise PackageError(f"{name} is {weight.dtype}, which a package cannot hold")
        self._header, self._places = safetensors.lay_out(
            {n: safetensors.TensorInfo.of(w) for n, w in self.tensors.items()}
        )
        self.offsets = [self._places[name].start for name in self.tensors]
        self.size = len(self._header) + sum(place.size for place in self._places.values())

    def contents(self) -> Iterator[Any]:
        return safetensors.contents(self._header, (self.tensors[name] for name in self._places))


@dataclass
class Payload:
    """A backend's part of a package."""

    stored: Stored
    tables: Tables
    members: dict[str, bytes]
    libraries: int = 0
    """How many of Lampwork's own there are for each target."""
    needs: dict[str, Any] | None = None
    """What it asks of torch."""


def describe_call(traced: tracing.ExportTrace, flat: flattening.Flattened) -> dict[str, Any]:
    spec = traced.program.call_spec
    args, kwargs = pytrees.describe(spec.in_spec, iter(flat.inputs))["children"]
    names = [*traced.positional[: len(args["keys"])], *kwargs["keys"]]
    return {
        "positional": traced.positional,
        "defaults": traced.defaults,
        "arguments": dict(zip(names, args["children"] + kwargs["children"], strict=True)),
        "results": pytrees.describe(spec.out_spec, iter(flat.outputs)),
    }


def ports_of(
    call: Mapping[str, Any], tensors: Iterable[PortLayout], results: Iterable[PortLayout]
) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs. `tensors` are those inputs that are no numbers."""
    tensors, inputs = iter(tensors), []
    for name, is_number in (leaf for item in call["arguments"].items() for leaf in _leaf_names(*item)):
        dtype, shape, strides, is_written = PortLayout(torch.int64, ()) if is_number else next(tensors)
        inputs.append(Port(name, name_of(dtype), shape, strides, is_written, is_number))
    outputs = [
        Port(name, name_of(layout.dtype), layout.shape, is_number=is_number)
        for (name, is_number), layout in zip(_leaf_names("result", call["results"]), results, strict=True)
    ]
    for port in (*inputs, *outputs):
        if port.dtype not in DTYPES or len(port.shape) > MOST_DIMENSIONS:
            raise PackageError(
                f"{port.name} is {port.dtype} of {len(port.shape)} dimensions, which a package cannot take"
            )
    return inputs, outputs


def _leaf_names(name: str, tree: trees.Tree) -> Iterator[tuple[str, bool]]:
    """The name of each tensor or number in a tree, and whether it is a number."""
    if "tensor" in tree or "number" in tree:
        yield name, "number" in tree
    for key, child in zip(tree.get("keys", ()), tree.get("children", ()), strict=True):
        yield from _leaf_names(trees.child_name(name, tree, key), child)


def describe_port(port: Port) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in port.fixed_shape]
    return {
        "name": port.name,
        "dtype": port.dtype,
        "shape": shape,
        "is_written": port.is_written,
        "is_number": port.is_number,
    }
