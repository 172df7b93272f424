"""Torch's tensors and NumPy's arrays behind one small interface. Neither library is imported until a caller has."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from lampwork.support.dtypes import DTYPES, name_of


class Arrays(Protocol):
    def readable(self, name: str, array: Any, is_written: bool, device: Any = None) -> Any:
        """The array, or a copy whose memory is its values. A tensor must be on `device`, by default the CPU."""

    def layout(self, array: Any) -> tuple[int, Sequence[int]]:
        """Its address, and its strides in elements."""

    def allocate(self, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any: ...

    def dense_copy(self, array: Any) -> Any: ...


class _Torch:
    def __init__(self) -> None:
        import torch

        self._torch = torch

    def readable(self, name: str, array: Any, is_written: bool, device: Any = None) -> Any:
        is_there = array.is_cpu if device is None else array.device == device
        if not is_there or array.layout != self._torch.strided or array.is_nested:
            where = "the CPU" if device is None or device.type == "cpu" else device
            raise ValueError(f"{name} must be a dense tensor on {where}, not {array.layout} on {array.device}")
        if is_written and not array.is_inference():
            self._torch.autograd.graph.increment_version(array)
        if not (array.is_conj() or array.is_neg()):
            return array
        if is_written:
            raise ValueError(f"{name} is written, so it must not be a conjugate or negative view")
        return array.resolve_conj().resolve_neg()

    def layout(self, array: Any) -> tuple[int, Sequence[int]]:
        return array.data_ptr(), array.stride()

    def allocate(self, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return self._torch.empty_strided(shape, strides, dtype=getattr(self._torch, dtype), device="cpu")

    def dense_copy(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)


class _NumPy:
    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def readable(self, name: str, array: Any, is_written: bool, device: Any = None) -> Any:
        is_plain = array.dtype.isnative and not any(stride % (array.itemsize or 1) for stride in array.strides)
        if is_written and not (is_plain and array.flags.writeable):
            raise ValueError(f"{name} is written, so it must be a writable array in this machine's byte order")
        return self._numpy.asarray(array) if is_plain else array.astype(array.dtype.newbyteorder("="), order="C")

    def layout(self, array: Any) -> tuple[int, Sequence[int]]:
        return array.ctypes.data, [stride // array.itemsize for stride in array.strides]

    def allocate(self, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        if dtype == "bfloat16":
            try:
                __import__("ml_dtypes")
            except ImportError:
                raise ValueError("an output is bfloat16, which NumPy has only with the package ml_dtypes") from None
        order = sorted(range(len(shape)), key=lambda dimension: -strides[dimension])
        return self._numpy.empty([shape[dimension] for dimension in order], dtype).transpose(self._numpy.argsort(order))

    def dense_copy(self, array: Any) -> Any:
        return array.copy(order="C")


torch_arrays, numpy_arrays = functools.cache(_Torch), functools.cache(_NumPy)


def library_of(name: str, array: Any) -> Arrays:
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return torch_arrays()
    if (numpy := sys.modules.get("numpy")) and isinstance(array, numpy.ndarray | numpy.generic):
        return numpy_arrays()
    raise ValueError(f"{name} must be a torch tensor or a NumPy array, not a {type(array).__name__}")


@functools.cache
def code_of(dtype: Any) -> int:
    """0 for a dtype that no package takes."""
    return DTYPES[name_of(dtype)].code if name_of(dtype) in DTYPES else 0
