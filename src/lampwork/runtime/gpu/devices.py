"""What a program needs of a device, and CUDA's driver as one."""

from __future__ import annotations

import ctypes
import functools
import weakref
from array import array
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, Protocol

import torch

from lampwork.runtime.gpu.faults import FLAG_WORDS, Faults
from lampwork.runtime.gpu.stages import Batch, GpuKernel
from lampwork.store import private_library
from lampwork.support.errors import LampworkError
from lampwork.support.pytorch import aten

_OUT_OF_MEMORY = 2
_MOST_DYNAMIC_SHARED_BYTES, _SHARED_BYTES_WITHOUT_ASKING = 8, 48 << 10
_PORTABLE_AND_MAPPED = 3
_FIRST_WITH_EARLY_LAUNCH = 90


class Device(Protocol):
    faults: Faults

    def batch(self, kernels: Sequence[GpuKernel], table: Sequence[int]) -> Batch: ...

    def read(self, address: int, size: int) -> bytes:
        """Waits for all that has been launched."""


def open_device(device: torch.device, capability: int, launcher: bytes) -> Device:
    """A capability of 0 asks for the interpreter."""
    if not capability:
        from lampwork.runtime.gpu.interpreter import INTERPRETER

        return INTERPRETER
    if (device.index or 0) >= torch.cuda.device_count():
        raise LampworkError(f"it runs on {device}, which torch does not see")
    if (found := capability_of(device)) != capability:
        raise LampworkError(f"its kernels are for sm_{capability}, and {device} is sm_{found}")
    return _cuda_device(device, capability, launcher)


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def _cuda_device(device: torch.device, capability: int, launcher: bytes) -> CudaDevice:
    torch.cuda.init()
    stream = functools.partial(aten.current_stream, device)
    return CudaDevice(ctypes.CDLL("libcuda.so.1"), device.index, capability, launcher, stream)


class CudaDevice:
    def __init__(
        self, driver: ctypes.CDLL, index: int, capability: int, launcher: bytes, stream: Callable[[], int]
    ) -> None:
        self._driver, self._stream, self._starts_early = driver, stream, capability >= _FIRST_WITH_EARLY_LAUNCH
        self._functions: dict[GpuKernel, int] = {}
        self._launcher = ctypes.CDLL(str(private_library(launcher)))
        self._launcher.lw_new_batch.restype = c_void_p
        self._launcher.lw_launch.argtypes = c_void_p, c_void_p, c_void_p
        names = ctypes.c_char_p.in_dll(self._launcher, "lw_driver_functions").value or b""
        found = [ctypes.cast(getattr(driver, name, 0), c_void_p) for name in names.decode().split()]
        self._table = (c_void_p * len(found))(*found)

        handle, self._context, flag = c_int(), c_void_p(), c_void_p()
        self._check(driver.cuInit(0))
        self._check(driver.cuDeviceGet(byref(handle), index))
        self._check(driver.cuDevicePrimaryCtxRetain(byref(self._context), handle))  # it is torch's too
        self._call("cuMemHostAlloc", byref(flag), c_size_t(8 * FLAG_WORDS), _PORTABLE_AND_MAPPED)
        self.faults = Faults(flag.value or 0, functools.partial(self._call, "cuCtxSynchronize"))

    def batch(self, kernels: Sequence[GpuKernel], table: Sequence[int]) -> Batch:
        loaded = [word for one in kernels for word in (self._load(one), one.threads, one.shared_bytes)]
        arrays = (c_int64 * len(loaded))(*loaded), (ctypes.c_int32 * len(table))(*table)
        address = self._launcher.lw_new_batch(self._table, self._context, *arrays, len(table), self._starts_early)
        if not address:
            raise MemoryError("no memory for the launches of a program")
        launch, stream, check = self._launcher.lw_launch, self._stream, self._check

        def batch(slots: array[int]) -> None:
            if status := launch(address, slots.buffer_info()[0], stream()):
                check(status)

        weakref.finalize(batch, self._free, address, arrays).atexit = False
        return batch

    def read(self, address: int, size: int) -> bytes:
        found, stream = ctypes.create_string_buffer(size), c_void_p(self._stream())
        self._call("cuMemcpyDtoHAsync_v2", found, c_uint64(address), c_size_t(size), stream)
        self._call("cuStreamSynchronize", stream)
        return found.raw

    def _free(self, address: int, borrowed: object) -> None:
        self._launcher.lw_free_batch(c_void_p(address))

    def _load(self, kernel: GpuKernel) -> int:
        if kernel not in self._functions:
            module, function = c_void_p(), c_void_p()
            self._call("cuModuleLoadData", byref(module), kernel.image)
            self._call("cuModuleGetFunction", byref(function), module, kernel.name.encode())
            if kernel.shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
                self._call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
            self._functions[kernel] = function.value or 0
        return self._functions[kernel]

    def _call(self, name: str, *arguments: Any) -> None:
        self._check(self._driver.cuCtxPushCurrent_v2(self._context))
        status = getattr(self._driver, name)(*arguments)
        self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        self._check(status)

    def _check(self, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else LampworkError
            raise kind(f"CUDA error {status}: {(text.value or b'unknown').decode()}")
