"""Triton's interpreter as a device, which runs the generated source on CPU tensors.

By itself the interpreter truncates bfloat16 and multiplies it as integers, has no libdevice, and reduces one element at
a time. Those parts are replaced while a kernel of ours runs.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import runpy
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from lampwork.runtime.gpu.faults import FLAG_WORDS, Faults
from lampwork.runtime.gpu.stages import Batch, GpuKernel, calls_in
from lampwork.store import private_copy
from lampwork.support.errors import ToolchainError

_lock = threading.Lock()
"""The interpreter keeps its state in Triton's modules."""


class Interpreter:
    def __init__(self) -> None:
        self._flag = (ctypes.c_int64 * FLAG_WORDS)()
        self.faults = Faults(ctypes.addressof(self._flag))

    def batch(self, kernels: Sequence[GpuKernel], table: Sequence[int]) -> Batch:
        calls = list(calls_in(table))

        def batch(slots: array[int]) -> None:
            for call in calls:
                number, programs, *arguments = (slots[first] + slots[second] for first, second in call.words)
                interpret(kernels[number], programs, arguments)

        return batch

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)


INTERPRETER = Interpreter()


def interpret(kernel: GpuKernel, programs: int, arguments: Sequence[int]) -> None:
    def typed(number: int, kind: str) -> Any:
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(
            TensorHandle(numpy.array([number], numpy.uint64 if kind[0] == "*" else numpy.int64), dtype), dtype
        )

    with _lock, _mended():
        try:
            _function(kernel)[(programs,)](*map(typed, arguments, kernel.parameters))
        except InterpreterError as error:  # as one of ours, so that the call is not quietly made again in torch
            raise ToolchainError(f"Triton's interpreter failed in {kernel.name}: {error}") from error


@functools.cache
def _function(kernel: GpuKernel) -> Any:
    """Whether or not Triton was told to interpret when it was imported."""
    with mock.patch("triton.jit", InterpretedFunction):
        path = private_copy(f"{hashlib.sha256(kernel.image).hexdigest()}.py", kernel.image)
        function = runpy.run_path(str(path))[kernel.name]
    function.fn.__globals__.update(
        libdevice=_Libdevice(), prefetch=_nothing, gdc_wait=_nothing, gdc_launch_dependents=_nothing
    )
    return function


def _nothing(*_: Any, **__: Any) -> None:
    pass


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    builder = interpreter.InterpreterBuilder
    with (
        mock.patch.object(builder, "cast_impl", functools.partialmethod(_cast, builder.cast_impl)),
        mock.patch.object(builder, "create_splat", _splat),
        mock.patch.object(builder, "create_dot", _dot),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce),
        mock.patch.object(interpreter.ScanOps, "generic_scan", _scan),
        mock.patch.object(
            interpreter, "_patch_lang_tensor", functools.partial(_patch_tensor, interpreter._patch_lang_tensor)
        ),
        numpy.errstate(all="ignore"),
    ):
        yield


def _patch_tensor(original: Callable[..., None], tensor: Any, scope: Any) -> None:
    """Triton 3.6 takes a loop's bound from an array in a way that NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _widened(handle: Any) -> Any:
    is_bfloat16 = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(numpy.uint32) << 16).view(numpy.float32) if is_bfloat16 else handle.data


def _cast(builder: Any, original: Callable[..., Any], source: Any, kind: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_widened(source), tl.float32)
    if kind.scalar != tl.bfloat16:
        return original(builder, source, kind)
    rounded = torch.from_numpy(source.data.astype(numpy.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _splat(builder: Any, kind: Any, scalar: Any) -> Any:
    """The interpreter's own would give a comparison's result the type of its operands."""
    return TensorHandle(numpy.full(kind.shape, scalar.data.reshape(())), scalar.dtype.scalar)


def _dot(builder: Any, left: Any, right: Any, total: Any, *_: Any) -> Any:
    return TensorHandle(numpy.matmul(_widened(left), _widened(right), dtype=numpy.float32) + total.data, tl.float32)


def _combined(operation: Any, like: Sequence[Any], first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    operands = (
        operation.to_tensor(part, one.dtype) for side in (first, second) for part, one in zip(side, like, strict=True)
    )
    found = operation.combine_fn.fn(*operands)
    return [one.handle.data for one in (found if isinstance(found, tuple) else (found,))]


def _reduce(operation: Any, operands: Sequence[Any]) -> list[Any]:
    """In a tree, as a GPU does. Every extent is a power of two."""
    parts, axis = [one.handle.data for one in operands], operation.axis
    while parts[0].shape[axis] > 1:
        parts = _combined(operation, operands, *zip(*(numpy.split(part, 2, axis) for part in parts), strict=True))
    parts = parts if operation.keep_dims else [part.squeeze(axis) for part in parts]
    return [operation.to_tensor(part, one.dtype) for part, one in zip(parts, operands, strict=True)]


def _scan(operation: Any, operands: Sequence[Any]) -> list[Any]:
    (operand,), step = operands, 1
    data = operand.handle.data.swapaxes(0, operation.axis).copy()
    while step < len(data):
        first, second = (numpy.roll(data, step, 0),), (data,)
        data[step:] = _combined(operation, operands, first, second)[0][step:]
        step *= 2
    return [operation.to_tensor(data.swapaxes(0, operation.axis), operand.dtype)]


class _Libdevice:
    """Torch's functions of the same names."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, "round" if name == "rint" else name)

        def apply(*operands: Any) -> Any:
            kind = operands[0].dtype
            found = function(*(torch.from_numpy(one.handle.data.copy()) for one in operands)).numpy()
            is_block = any(one.type.is_block() for one in operands)
            return tl.tensor(TensorHandle(found, kind), tl.block_type(kind, list(found.shape)) if is_block else kind)

        return apply
