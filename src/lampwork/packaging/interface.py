"""What every package says about its inputs and outputs, whichever backend builds it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lampwork.frontend.export import flattening
from lampwork.ir.sizes import Shape
from lampwork.packaging import tracing, trees
from lampwork.packaging.invocation import MOST_DIMENSIONS
from lampwork.packaging.tables import Port, Tables, WeightPlaces
from lampwork.runtime.blocks import lay_out
from lampwork.support import safetensors
from lampwork.support.dtypes import DTYPES, name_of
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import pytrees

_PAGE = 4096


class PortLayout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape = ()
    is_written: bool = False


class Stored:
    """The weights, and their places in the file or among the zeros."""

    def __init__(self, weights: Mapping[str, Tensor], unread: Collection[str] = ()) -> None:
        self.tensors = {tracing.weight_name(name): weight for name, weight in weights.items()}
        for name, weight in self.tensors.items():
            if not safetensors.can_hold(weight):
                raise PackageError(f"{name} is {weight.dtype}, which a package cannot hold")
        described = {name: safetensors.TensorInfo.of(weight) for name, weight in self.tensors.items()}
        absent = {tracing.weight_name(name) for name, weight in weights.items() if name in unread or _is_zeros(weight)}
        self.zeros = {name: place for name, place in described.items() if name in absent}
        self._header, self._in_file = safetensors.lay_out({n: one for n, one in described.items() if n not in absent})

        in_zeros, self._zero_bytes = lay_out(place.size for place in self.zeros.values())
        self._offsets = {name: ~offset for name, offset in zip(self.zeros, in_zeros, strict=True)}
        self._offsets |= {name: place.start for name, place in self._in_file.items()}
        self.bytes = len(self._header) + sum(place.size for place in self._in_file.values())

    def places(self, taken: Iterable[str], state: Iterable[str] | None = None) -> WeightPlaces:
        """For a program that takes these weights, in a package whose functions write to `state`."""
        spans = None if state is None else [(self._offsets[n], size) for n in state if (size := self.tensors[n].nbytes)]
        return WeightPlaces([self._offsets[name] for name in taken], self.bytes, self._zero_bytes, spans)

    def contents(self) -> Iterator[Any]:
        return safetensors.contents(self._header, (self.tensors[name] for name in self._in_file))


def _is_zeros(weight: Tensor) -> bool:
    """Bit for bit, so that -0.0 is stored. Less than a page is not worth leaving out."""
    distinct = weight[tuple(slice(None if stride else 1) for stride in weight.stride())]
    return weight.nbytes >= _PAGE and not safetensors.as_bytes(distinct).any()


class Function(NamedTuple):
    """A traced function, and how it is called."""

    flat: flattening.Flattened
    call: dict[str, Any]


@dataclass
class FunctionPayload:
    tables: Tables
    weight_order: list[str]
    libraries: range = range(0)
    """The numbers of its own among the libraries of each target."""
    needs: dict[str, Any] | None = None
    """What it asks of torch."""


@dataclass
class Payload:
    """A backend's part of a package."""

    stored: Stored
    functions: dict[str, FunctionPayload]
    members: dict[str, bytes]
    quantized: dict[str, Any] = field(default_factory=dict)
    """How each weight that is stored as quantized bytes is made from floats."""
    state: list[str] | None = None
    """The weights that calls write to, if sessions can have their own."""
    forms: dict[str, list[str]] = field(default_factory=dict)
    """For a weight that functions take in several formats, the names of the later ones."""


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
