"""An executable as JSON and some blobs. Only the classes listed here are ever built from what is read."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.ir import sizes
from lampwork.ir.aten_calls import Ref
from lampwork.ir.nodes import SymbolSource
from lampwork.runtime import gradients, script, workload, wrappers
from lampwork.runtime.accumulation import CloseTotal, OpenTotal
from lampwork.runtime.control_flow import Cond, WhileLoop
from lampwork.runtime.dropout import Bernoulli
from lampwork.runtime.executable import Executable
from lampwork.runtime.gpu import stages
from lampwork.runtime.gpu.program import GpuProgram
from lampwork.runtime.library import Library
from lampwork.runtime.program import Program
from lampwork.runtime.replay import split_graph
from lampwork.runtime.replay.by_size import BySize
from lampwork.runtime.restart import Undoing
from lampwork.support.pytorch import aten, custom_operators, literals

RECORDS: dict[str, Any] = {
    **{kind.__name__: kind for kind in (Executable, Undoing, BySize, Cond, WhileLoop, Ref, Program)},
    "UnderAutocast": aten.UnderAutocast, "SplitGraph": split_graph.SplitGraph,
    "Step": split_graph.PieceCall, "Live": split_graph.SplitCall, "Input": split_graph.PieceInput,
    "Conforming": wrappers.Conforming, "Detaching": wrappers.Detaching, "LeavingGradMode": wrappers.LeavingGradMode,
    "WithConstants": wrappers.WithConstants, "Writing": wrappers.Writing, "Spare": wrappers.Deferred,
    "Script": script.Script, "Allocate": script.Allocate, "Release": script.Release, "Call": script.TorchCall,
    "Result": script.Result, "Failure": script.Failure, "Constant": script.FrozenBuffer, "Slot": script.Slot,
    "Argument": script.Argument, "Held": script.SlotTensor, "View": script.TensorView, "Item": script.TensorItem,
    "Workload": workload.Workload, "Job": workload.KernelCost,
    **{kind.__name__: kind for kind in (GpuProgram, stages.GpuKernel, stages.GpuStage, stages.Repeat)},
    **{kind.__name__: kind for kind in (gradients.Differentiable, gradients.Backward, gradients.Junction)},
    "Bernoulli": Bernoulli, "Route": gradients.Route, "Endpoint": gradients.Endpoint,
    "StoredGraph": gradients.StoredGraph, "Empty": script.EmptyArgument,
    **{kind.__name__: kind for kind in (OpenTotal, CloseTotal, script.AllocateSaved)},
}  # fmt: skip
"""The classes that can be stored, by tag. The tags, and the keys of fields, are part of the package format."""

_SHARED = ("Program", "GpuProgram", "Artifact", "Bernoulli")
"""The tags of the records that equal pieces of a graph share. Each is stored once."""

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "frozenset": frozenset}
_ATOMS: dict[str, Any] = {"Quotient": sizes.Quotient, "Maximum": sizes.Maximum}


class Unencodable(Exception):
    """Part of an executable is an object of this process, or what is read names something that this one lacks."""


def encode(
    executable: Executable | None, add_library: Callable[[Program], int | None], add_blob: Callable[[bytes], int]
) -> Any:
    """`add_library` keeps a program's library, if any, and `add_blob` some bytes. Each returns a number for it."""
    return _Encoder(add_library, add_blob).encode(executable)


def decode(
    data: Any,
    library: Callable[[int], Library] | None,
    blobs: Sequence[bytes],
    *,
    checks_fakes: bool = True,
    gpu: torch.device | None = None,
) -> Executable | None:
    """A package does not check fake kernels: where it runs, there may be none. `gpu` replaces the one that it names."""
    executable = _Decoder(library, blobs, checks_fakes, gpu).decode(data)
    if not (executable is None or isinstance(executable, Executable)):
        raise Unencodable("it holds no executable")
    return executable


def _stored_fields(kind: Any) -> dict[str, str]:
    """The name of each, by its key."""
    stored = (one for one in dataclasses.fields(kind) if one.metadata.get("stored", True))
    return {one.metadata.get("key", one.name): one.name for one in stored}


class _Encoder:
    """An int, a string or None stands for itself. Anything else is a list that starts with a tag."""

    def __init__(self, add_library: Callable[[Program], int | None], add_blob: Callable[[bytes], int]) -> None:
        self._add_library, self._add_blob = add_library, add_blob
        self._programs: dict[int, int] = {}
        self._tags = {kind: tag for tag, kind in RECORDS.items()}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in (int, str, type(None)):
            return value
        if id(value) in self._programs:  # equal pieces share theirs
            return ["same", self._programs[id(value)]]
        if tag := self._tags.get(kind):
            fields = {key: self.encode(getattr(value, name)) for key, name in _stored_fields(kind).items()}
            if kind is Program:
                fields["library"] = None if (number := self._add_library(value)) is None else ["library", number]
            if tag in _SHARED:
                self._programs[id(value)] = len(self._programs)
            return [tag, fields]
        return self._encode_other(value)

    def _encode_other(self, value: Any) -> list[Any] | None:
        each = self.encode
        match value:
            case wrappers.Unstorable():
                raise Unencodable(value.reason)
            case SymbolSource():
                return ["source", *value]
            case tuple() | list() | frozenset():
                tag = next(tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
                return [tag, *map(each, sorted(value) if tag == "frozenset" else value)]
            case dict():
                return ["dict", *(each(part) for item in value.items() for part in item)]
            case sizes.Expr():
                return ["polynomial", each(value.terms)]
            case sizes.Symbol():
                return ["symbol", value.name, value.least, value.hint]
            case sizes.Quotient() | sizes.Maximum():
                return [type(value).__name__, *map(each, value.operands)]
            case Library():
                return None  # its program asks for its number
            case bytes():
                return ["bytes", self._add_blob(value)]
            case Tensor():
                flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value).view(-1)
                blob = self._add_blob(flat.view(torch.uint8).numpy().tobytes())
                device = () if value.is_cpu else (value.device,)
                return ["tensor", blob, *map(each, (value.dtype, tuple(value.shape), value.stride(), *device))]
            case type() if issubclass(value, Exception) and value.__module__ == "builtins":
                return ["error", value.__name__]
        if isinstance(operator := custom_operators.only_overload(value), aten.Operator):
            return ["operator", *custom_operators.identity_of(operator)]
        if literals.is_literal(value):
            return ["literal", literals.encode(value)]
        raise Unencodable(f"it runs {getattr(value, '__qualname__', None) or type(value).__name__}, which is not data")


class _Decoder:
    def __init__(
        self,
        library: Callable[[int], Library] | None,
        blobs: Sequence[bytes],
        checks_fakes: bool,
        gpu: torch.device | None,
    ) -> None:
        self._library, self._blobs, self._checks_fakes, self._gpu = library, blobs, checks_fakes, gpu
        self._programs: list[Any] = []

    def decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        tag, *parts = data
        if tag in RECORDS:
            names = _stored_fields(RECORDS[tag])
            record = RECORDS[tag](**{names[key]: self.decode(part) for key, part in parts[0].items()})
            if tag in _SHARED:
                self._programs.append(record)
            return record
        if tag == "literal":
            value = literals.decode(literals.from_json(parts[0]))
            return self._gpu if self._gpu and isinstance(value, torch.device) and value.type == "cuda" else value
        parts = list(map(self.decode, parts))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](parts)
        return _ATOMS[tag](*parts) if tag in _ATOMS else self._decode_other(tag, parts)

    def _decode_other(self, tag: str, parts: list[Any]) -> Any:
        match tag, parts:
            case "same", [number]:
                return self._programs[number]
            case "source", _:
                return SymbolSource(*parts)
            case "dict", _:
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case "polynomial", [terms]:
                return sizes.Expr(terms)
            case "symbol", _:
                return sizes.Symbol(*parts)
            case "library", [number] if self._library:
                return self._library(number)
            case "bytes", [blob]:
                return self._blobs[blob]
            case "tensor", [blob, dtype, shape, strides, *device]:
                flat = torch.tensor(bytearray(self._blobs[blob]), dtype=torch.uint8, device="cpu").to(
                    *device or ["cpu"]
                )
                return wrappers.laid_out(flat.view(dtype).view(shape), strides)
            case "error", [name] if issubclass(getattr(builtins, name), Exception):
                return getattr(builtins, name)
            case "operator", [name, schema, fake]:
                if isinstance(found := custom_operators.find_again(name, schema, fake * self._checks_fakes), str):
                    raise Unencodable(found)
                return found
        raise Unencodable(f"it has an unknown part, {tag!r}")
