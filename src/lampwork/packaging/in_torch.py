"""Runs a package that leaves some operators to torch: custom ones, random draws, or any that has no lowering."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from lampwork.packaging import arrays
from lampwork.packaging.arrays import Arrays
from lampwork.packaging.invocation import Checker, Weights
from lampwork.runtime import serialization
from lampwork.runtime.executable import NeedsTracing, Run
from lampwork.runtime.library import Library
from lampwork.store import private_library
from lampwork.support.dtypes import name_of
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import aten, custom_operators


class InTorch:
    def __init__(self, manifest: Mapping[str, Any], libraries: Sequence[bytes], members: Mapping[str, bytes]) -> None:
        needs = manifest["torch"]
        load_operator_libraries(needs, members)
        self._threads = ctypes.c_int(1)
        self._ports, self._names = manifest["inputs"], manifest["weight_order"]
        self._views: dict[str, tuple[Any, Tensor]] = {}

        @functools.cache
        def library(number: int) -> Library:
            loaded = Library.from_bytes(libraries[number], aten.parallel_entry())
            run, threads = loaded.run, self._threads
            loaded.run = lambda server, slots, _: run(server, slots, threads.value)
            return loaded

        self._run, self._checker = decode_program(needs, members, library), Checker(manifest, library(0))
        self.library = library(0)

    def bind(self, weights: Weights) -> list[Tensor]:
        """Sessions get the very same tensors for what they share, so that frozen weights are prepared once."""
        with torch.inference_mode(False):
            self._views = {
                name: known
                if (known := self._views.get(name)) and known[0] is weights[name]
                else (weights[name], view(weights, name))
                for name in self._names
            }
        return [self._views[name][1] for name in self._names]

    def __call__(self, weights: Any, inputs: list[Any], library: Arrays, threads: int) -> Sequence[Any]:
        symbols, self._threads.value = self._checker.read_sizes(inputs), threads
        given = [(port, x) for port, x in zip(self._ports, inputs, strict=True) if not port["is_number"]]
        tensors = [as_tensor(x) for _, x in given]
        try:
            with torch.no_grad():
                outputs = self._run(*symbols, *weights, *tensors)
        except NeedsTracing:
            written = " or ".join(port["name"] for port, _ in given if port["is_written"])
            raise ValueError(f"input {written} is written, so it must not overlap another") from None
        for (port, x), tensor in zip(given, tensors, strict=True):
            if port["is_written"] and not isinstance(x, Tensor):
                x[...] = as_array(tensor)
        return outputs if library is arrays.torch_arrays() else list(map(as_array, outputs))


def decode_program(
    needs: Mapping[str, Any],
    members: Mapping[str, bytes],
    library: Callable[[int], Library] | None = None,
    gpu: torch.device | None = None,
) -> Run:
    blobs = [members[f"constants/{needs.get('first_constant', 0) + number}"] for number in range(needs["constants"])]
    try:
        executable = serialization.decode(needs["program"], library, blobs, checks_fakes=False, gpu=gpu)
    except serialization.Unencodable as obstacle:
        raise PackageError(str(obstacle)) from None
    assert executable is not None
    return executable.run


def view(weights: Weights, name: str) -> Tensor:
    place, address, owner = weights[name]
    dtype = getattr(torch, place.dtype.name)
    if not place.size:
        return torch.empty(place.shape, dtype=dtype, device="cpu")
    memory: Any = (ctypes.c_char * place.size).from_address(address)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=dtype).view(place.shape)


def as_tensor(x: Any) -> Tensor:
    """Torch has no negative strides, and no read-only tensors."""
    if isinstance(x, Tensor):
        return x
    x = x if x.flags.writeable and min(x.strides, default=0) >= 0 else x.copy()
    is_bfloat = name_of(x.dtype) == "bfloat16"
    return torch.from_numpy(x.view(numpy.int16)).view(torch.bfloat16) if is_bfloat else torch.from_numpy(x)


def as_array(tensor: Tensor) -> Any:
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    return tensor.view(torch.int16).numpy().view(arrays.numpy_arrays().allocate("bfloat16", (), ()).dtype)


def require_version(needs: Mapping[str, Any], what_binds: str) -> None:
    if needs["version"] != torch.__version__:
        raise PackageError(f"{what_binds} it to torch {needs['version']}, and this is torch {torch.__version__}")


def load_operator_libraries(needs: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
    """Only those with an operator that is missing: registering one twice would abort the process."""
    if needs["operator_libraries"]:
        require_version(needs, "its operators in C++ bind")
    for name in needs["operator_libraries"]:
        content = members[name]
        missing = (one.partition("::") for one in needs["operators"] if not custom_operators.is_registered(one))
        if any(namespace.encode() in content and short.encode() in content for namespace, _, short in missing):
            try:
                torch.ops.load_library(str(private_library(content)))
            except OSError as error:
                raise PackageError(f"its member {name} cannot be loaded: {error.__cause__ or error}") from None
