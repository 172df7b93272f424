"""Runs a package that the inductor backend built."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lampwork.packaging import arrays, container, in_torch, sites
from lampwork.packaging.arrays import Arrays
from lampwork.packaging.invocation import Checker, Weights
from lampwork.store import private_copy
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import aten
from lampwork.targets.cpu.instruction_sets import cpu_features
from lampwork.targets.inductor import aoti
from lampwork.targets.inductor.aoti_hosting import dense, dense_copy

_ALIGNMENT = 16
"""What Inductor's kernels for a GPU assume of an input's address."""


class _Bound(NamedTuple):
    tensors: list[Tensor]
    streams: set[Any]
    """The streams that the allocator has been told read the weights."""


class InInductor:
    library = None

    def __init__(self, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
        needs, built = manifest["torch"], manifest["torch"]["inductor"]
        in_torch.require_version(needs, "its code from Inductor binds")
        if missing := sorted(set(built["cpu_features"]) - cpu_features()):
            raise PackageError(f"its code from Inductor needs a CPU with {', '.join(missing)}")
        self._device = _device_for(built)
        in_torch.load_operator_libraries(needs, members)
        called = [sites.decode(site, self._device) for site in built["sites"]]

        devices = {"cpu": torch.device("cpu"), self._device.type: self._device}
        self._weight_devices = dict(
            zip(manifest["weight_order"], map(devices.get, built["weight_devices"]), strict=True)
        )
        self._placed: dict[str, tuple[int, Any, Tensor]] = {}
        tensors = [number for number, port in enumerate(manifest["inputs"]) if not port["is_number"]]
        self._inputs = dict(zip(tensors, map(devices.__getitem__, built["input_devices"]), strict=True))
        self._ports, self._orders = manifest["inputs"], built["input_orders"]
        self._checker = Checker(manifest, _Checks(members[container.INDUCTOR_CHECKS]), self._inputs)
        try:
            self._runner = aoti.Runner(_unpack(members), self._device, called)
        except RuntimeError as error:
            raise PackageError(f"its code from Inductor cannot be loaded: {error}") from None

    def bind(self, weights: Weights) -> _Bound:
        """Only those that have been replaced are moved again, since a buffer on a GPU holds what calls wrote to it."""
        placed = {}
        for name, device in self._weight_devices.items():
            _, address, owner = weights[name]
            known = self._placed.get(name)
            is_current = known is not None and known[0] == address and known[1] is owner
            with torch.inference_mode(False):
                placed[name] = (
                    known if known and is_current else (address, owner, in_torch.view(weights, name).to(device))
                )
        self._placed = placed
        return _Bound([tensor for _, _, tensor in placed.values()], set())

    def __call__(self, weights: Any, inputs: list[Any], library: Arrays, threads: int) -> Sequence[Any]:
        symbols = self._checker.read_sizes(inputs)
        given = {number: in_torch.as_tensor(inputs[number]).detach() for number in self._inputs}
        written = [number for number in given if self._ports[number]["is_written"]]
        for number in written:
            self._require_own_memory(number, given)
        used = {
            n: _conforming(given[n].to(self._inputs[n]), order) for n, order in zip(given, self._orders, strict=True)
        }
        self._note_stream(weights)
        outputs = _apart(self._runner(symbols, [*weights.tensors, *used.values()], threads))
        for number in written:
            if not isinstance(inputs[number], Tensor):
                inputs[number][...] = in_torch.as_array(used[number].cpu())
            elif used[number] is not given[number]:
                given[number].copy_(used[number])
        return outputs if library is arrays.torch_arrays() else [in_torch.as_array(one.cpu()) for one in outputs]

    def _require_own_memory(self, number: int, given: Mapping[int, Tensor]) -> None:
        tensor, prefix = given[number], f"input {self._ports[number]['name']} is written, so it must not"
        for dimension, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if size > 1 and stride == 0:
                raise ValueError(f"{prefix} be broadcast, as its dimension {dimension} is")
        own = _span(tensor)
        for other in given.keys() - {number}:
            span = _span(given[other])
            if given[other].device == tensor.device and max(own.start, span.start) < min(own.stop, span.stop):
                raise ValueError(f"{prefix} overlap input {self._ports[other]['name']}")

    def _note_stream(self, weights: _Bound) -> None:
        """Or the memory of a weight that is replaced could be given out while this stream's kernels still read it."""
        if self._device.type == "cuda" and (stream := torch.cuda.current_stream(self._device)) not in weights.streams:
            for tensor in weights.tensors:
                if tensor.is_cuda:
                    tensor.record_stream(stream)
            weights.streams.add(stream)


class _Checks:
    def __init__(self, content: bytes) -> None:
        self._library = ctypes.CDLL(str(private_copy(f"{hashlib.sha256(content).hexdigest()}.so", content)))

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *parameters)((name, self._library))


def _device_for(built: Mapping[str, Any]) -> torch.device:
    if built["device"] == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise PackageError("it runs on a CUDA device, and torch sees none")
    device = torch.device("cuda", torch.cuda.current_device())
    wanted, found = (".".join(map(str, one)) for one in (built["capability"], torch.cuda.get_device_capability(device)))
    if wanted != found:
        raise PackageError(f"its kernels are for compute capability {wanted}, and {device} has {found}")
    return device


def _unpack(members: Mapping[str, bytes]) -> Path:
    library, calls = members[container.INDUCTOR_LIBRARY], members[container.INDUCTOR_CALLS]
    stem = hashlib.sha256(library + calls).hexdigest()
    if calls:
        private_copy(f"{stem}.json", calls)
    return private_copy(f"{stem}.so", library)


def _conforming(tensor: Tensor, order: list[int]) -> Tensor:
    is_aligned = tensor.data_ptr() % (_ALIGNMENT if tensor.is_cuda else tensor.itemsize) == 0
    return (dense if is_aligned else dense_copy)(tensor, order)


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel()))


def _apart(outputs: list[Tensor]) -> list[Tensor]:
    """Inductor may give one buffer for two outputs that are equal."""
    firsts: dict[int, int] = {}
    return [one if firsts.setdefault(aten.memory_of(one), n) == n else one.clone() for n, one in enumerate(outputs)]
