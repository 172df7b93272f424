"""Runs a package whose weights may belong on a GPU: moves them there, and checks and places each call's inputs."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lampwork.packaging import arrays, in_torch
from lampwork.packaging.arrays import Arrays
from lampwork.packaging.invocation import Checker, Weights
from lampwork.store import private_library
from lampwork.support.errors import PackageError


class _Bound(NamedTuple):
    tensors: list[Tensor]
    streams: set[Any]
    """The streams that the allocator has been told read the weights."""


class OnDevice(abc.ABC):
    library = None

    def __init__(self, manifest: Mapping[str, Any], built: Mapping[str, Any], checks: bytes) -> None:
        self._device = _device_for(built)
        devices = {"cpu": torch.device("cpu"), self._device.type: self._device}
        self._weight_devices = dict(
            zip(manifest["weight_order"], map(devices.get, built["weight_devices"]), strict=True)
        )
        self._placed: dict[str, tuple[int, Any, Tensor]] = {}
        tensors = [number for number, port in enumerate(manifest["inputs"]) if not port["is_number"]]
        self._inputs = dict(zip(tensors, map(devices.__getitem__, built["input_devices"]), strict=True))
        self._ports, self._checker = manifest["inputs"], Checker(manifest, _Checks(checks), self._inputs)

    @abc.abstractmethod
    def _run(self, symbols: Sequence[int], tensors: list[Tensor], threads: int) -> Sequence[Tensor]:
        """The tensors are the weights and then the inputs."""

    def _conforming(self, inputs: Iterable[Tensor]) -> Iterable[Tensor]:
        return inputs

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
        used = dict(zip(given, self._conforming(given[n].to(self._inputs[n]) for n in given), strict=True))
        self._note_stream(weights)
        outputs = self._run(symbols, [*weights.tensors, *used.values()], threads)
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
        self._library = ctypes.CDLL(str(private_library(content)))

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


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel()))
