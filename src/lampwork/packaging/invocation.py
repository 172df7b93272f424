"""Calls a package's library by `runtime/c/package.h`."""

from __future__ import annotations

import builtins
import ctypes
import operator
import struct
import sys
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from lampwork.packaging import arrays
from lampwork.packaging.arrays import Arrays
from lampwork.runtime import signals
from lampwork.runtime.blocks import Block
from lampwork.runtime.library import Library
from lampwork.support.cores import usable_cores
from lampwork.support.dtypes import DTYPES
from lampwork.support.errors import PackageError
from lampwork.support.safetensors import TensorInfo

Weights: TypeAlias = dict[str, tuple[TensorInfo, int, Any]]
"""The address of each weight, and the objects that keep that memory alive."""

MOST_DIMENSIONS = 12
_TENSOR = struct.Struct(f"Pii{2 * MOST_DIMENSIONS}q")
_ERROR = struct.Struct("32s480s")
_SHAPE = 2
"""The word of a tensor at which its shape starts."""
_NO_SIZES = (0,) * MOST_DIMENSIONS


class Functions(Protocol):
    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]: ...


class Checker:
    """Describes inputs to the library, which alone knows what they must be."""

    def __init__(
        self, manifest: Mapping[str, Any], library: Functions, devices: Mapping[int, Any] | None = None
    ) -> None:
        """`devices` says where inputs belong, by their numbers. By default that is the CPU."""
        self._ports, self._symbols, self._devices = manifest["inputs"], manifest["symbols"], devices or {}
        self._read_sizes = library.function("lw_read_sizes", ctypes.c_bool, *[ctypes.c_void_p] * 3)

    def describe(self, inputs: list[Any]) -> array[int]:
        """Replaces in `inputs` each that had to be copied, so that the caller keeps it alive."""
        described = array("q", bytes(_TENSOR.size * len(inputs)))
        for number, (port, given) in enumerate(zip(self._ports, inputs, strict=True)):
            name = f"input {port['name']}"
            if port["is_number"]:
                inputs[number] = held = _integer(name, given)
                fields = held.buffer_info()[0], DTYPES["int64"].code, 0, *_NO_SIZES, *_NO_SIZES
            else:
                library = arrays.library_of(name, given)
                inputs[number] = held = library.readable(name, given, port["is_written"], self._devices.get(number))
                if not (code := arrays.code_of(held.dtype)) or held.ndim > MOST_DIMENSIONS:
                    raise ValueError(
                        f"{name} must be {port['dtype']} {port['shape']}, not {held.dtype} {list(held.shape)}"
                    )
                (address, strides), unused = library.layout(held), _NO_SIZES[held.ndim :]
                fields = address, code, held.ndim, *held.shape, *unused, *strides, *unused
            _TENSOR.pack_into(described, number * _TENSOR.size, *fields)
        return described

    def read_sizes(self, inputs: list[Any]) -> Sequence[int]:
        described, symbols, error = self.describe(inputs), array("q", [0] * self._symbols), _blank_error()
        if not self._read_sizes(*(part.buffer_info()[0] for part in (described, symbols, error))):
            raise _exception(error)
        return symbols


def _integer(name: str, given: Any) -> array[int]:
    try:
        return array("q", [operator.index(given)])
    except (TypeError, OverflowError):
        raise ValueError(f"{name} must be an integer, not {given!r}") from None


def _blank_error() -> array[int]:
    return array("B", bytes(_ERROR.size))


def _exception(error: array[int]) -> BaseException:
    kind, message = (part.partition(b"\0")[0].decode(errors="replace") for part in _ERROR.unpack(error))
    if kind == "InterruptedError":
        return signals.interruption()
    found = getattr(builtins, kind, None)
    return found(message) if isinstance(found, type) and issubclass(found, Exception) else PackageError(message)


class _Outputs:
    def __init__(self, dtypes: Sequence[str], library: Arrays) -> None:
        self.dtypes, self.library = dtypes, library
        self.arrays: list[Any] = [None] * len(dtypes)
        self.error: BaseException | None = None


def _allocate(outputs: _Outputs, number: int, layout: int) -> int:
    try:
        _, _, rank, *sizes = _TENSOR.unpack(ctypes.string_at(layout, _TENSOR.size))
        made = outputs.library.allocate(outputs.dtypes[number], sizes[:rank], sizes[MOST_DIMENSIONS:][:rank])
        outputs.arrays[number] = made
        return outputs.library.layout(made)[0]
    except BaseException as error:  # it cannot pass through C, so the caller raises it again
        outputs.error = error
        return 0


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int32, ctypes.c_void_p)(_allocate)
_ALLOCATE = ctypes.cast(_CALLBACK, ctypes.c_void_p).value or 0


def torchs_threads() -> int | None:
    """A second pool beside torch's would spin against it."""
    if sys.modules.get("torch") is None:
        return None
    from lampwork.support.pytorch.aten import parallel_entry

    return parallel_entry()


class InC:
    """Runs a package that leaves nothing to torch, by the same call that a C program makes."""

    def __init__(self, manifest: Mapping[str, Any], content: bytes, state: Collection[str]) -> None:
        self._unchanging = [name for name in manifest["weight_order"] if name not in state]
        self._frozen: tuple[list[Any], Block] | None = None
        self.library = Library.from_bytes(content, torchs_threads())
        self._checker, self._names = Checker(manifest, self.library), manifest["weight_order"]
        self._dtypes = [port["dtype"] for port in manifest["outputs"]]
        self._ranks = [len(port["shape"]) for port in manifest["inputs"]]
        self._invoke = self.library.function("lw_invoke", ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)

    def bind(self, weights: Weights) -> tuple[array[int], Any]:
        addresses = array("Q", [weights[name][1] for name in self._names])
        if not self.library.has("lw_freeze"):
            return addresses, weights
        sources = [weights[name] for name in self._unchanging]
        if self._frozen is None or not all(map(operator.is_, sources, self._frozen[0])):  # sessions share them
            self._frozen = sources, self._freeze(addresses)
        return addresses + array("Q", [self._frozen[1].address]), (weights, self._frozen)

    def _freeze(self, weights: array[int]) -> Block:
        constants, error = Block(self.library.function("lw_constant_bytes", ctypes.c_int64)()), _blank_error()
        addresses = weights + array("Q", [constants.address])
        invocation = array("Q", (self.library.host, addresses.buffer_info()[0], 0, 0, 0, usable_cores()))
        freeze = self.library.function("lw_freeze", ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)
        if not freeze(invocation.buffer_info()[0], error.buffer_info()[0]):
            raise _exception(error)
        return constants

    def __call__(self, weights: Any, inputs: list[Any], library: Arrays, threads: int) -> Sequence[Any]:
        described, outputs, error = self._checker.describe(inputs), _Outputs(self._dtypes, library), _blank_error()
        addresses = self.library.host, weights[0].buffer_info()[0], described.buffer_info()[0]
        invocation = array("Q", (*addresses, _ALLOCATE, id(outputs), threads))
        if not self._invoke(invocation.buffer_info()[0], error.buffer_info()[0]) or outputs.error:
            raise outputs.error or _exception(error)
        return outputs.arrays

    def integer_call(self, weights: Any) -> IntegerCall:
        return IntegerCall(self.library, self._invoke, weights, self._ranks)


class IntegerCall:
    """A call for one thread that takes dense int64 and fills one output, in a third of the time.

    A step of decoding leaves none of Python in the processor's caches, so each line that it runs counts.
    """

    def __init__(self, library: Library, invoke: Callable[..., bool], weights: Any, ranks: Sequence[int]) -> None:
        self._invoke, self._weights, self._error = invoke, weights, _blank_error()
        self._described, self._output = array("q", bytes(_TENSOR.size * len(ranks))), array("Q", [0])
        for number, rank in enumerate(ranks):
            strides = 1, 1, *_NO_SIZES[2:]
            _TENSOR.pack_into(
                self._described, number * _TENSOR.size, 0, DTYPES["int64"].code, rank, *_NO_SIZES, *strides
            )
        given = ctypes.cast(library.function("lw_given_output", None), ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        addresses = (part.buffer_info()[0] for part in (weights[0], self._described))
        self._invocation = array("Q", (library.host, *addresses, given, self._output.buffer_info()[0], 0))
        self._ranks, self._addresses = ranks, (self._invocation.buffer_info()[0], self._error.buffer_info()[0])

    def __call__(self, inputs: Sequence[list[int]], rows: int, output: int, threads: int) -> None:
        """Each matrix among the inputs has so many rows. `output` is an address with room for the result."""
        described, held, at = self._described, [array("q", one) for one in inputs], 0
        for numbers, rank in zip(held, self._ranks, strict=True):
            described[at], described[at + _SHAPE] = numbers.buffer_info()
            if rank == 2:
                described[at + _SHAPE] = rows
                described[at + _SHAPE + 1] = described[at + _SHAPE + MOST_DIMENSIONS] = len(numbers) // rows
            at += _TENSOR.size // 8
        self._output[0], self._invocation[-1] = output, threads
        if not self._invoke(*self._addresses):
            raise _exception(self._error)
