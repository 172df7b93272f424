"""A program's shared library, behind the C interface of `runtime/c/program.h`."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from lampwork.runtime import signals
from lampwork.store.scratch import private_library
from lampwork.support.cores import most_threads
from lampwork.support.errors import LampworkError

INTERFACE_VERSION = 1
DONE, HOST_FAILED, OUT_OF_MEMORY, INTERRUPTED = 0, -1, -2, -3
FIRST_DETAIL_SLOT, FIRST_ARGUMENT_SLOT = 1, 5


class Server(Protocol):
    """The caller's side of one call."""

    error: BaseException | None

    def serve(self, request: int) -> None: ...


EntryPoint: TypeAlias = Callable[[Server | None, int, int], int]
"""Runs a program on the slots at an address, on some threads and without the GIL, and returns its status."""

_Serve = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_int32)


def _serve(server: Server, request: int) -> int:
    try:
        server.serve(request)
    except BaseException as error:  # it cannot pass through C, so the caller raises it again
        server.error = error
        return 1
    return 0


class _Host(ctypes.Structure):
    _fields_ = (
        ("allocate", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        ("parallel", ctypes.c_void_p),
        ("serve", _Serve),
    )


class _Limit(ctypes.Structure):
    _fields_ = (("parallel", ctypes.c_void_p), ("threads", ctypes.c_int))


thread_limit = _Limit(threads=most_threads())
"""Every program reads it at each call."""


class _SharedHost:
    """All programs use the block cache and thread pool of the first that was loaded."""

    def __init__(self) -> None:
        self.table = _Host(serve=_Serve(_serve))
        self.own_pool: int | None = None
        self.borrow: Callable[..., Any] | None = None
        self.forked = False
        self.lock = threading.Lock()

    def complete(self, library: ctypes.CDLL, parallel: int | None) -> None:
        with self.lock:
            if self.own_pool is None:
                library.lw_default_host(ctypes.byref(self.table))
                self.own_pool = thread_limit.parallel = self.table.parallel
                self.borrow = getattr(library, "lw_borrow_threads", None)
            if parallel and not self.forked:
                if self.borrow:
                    self.borrow(ctypes.byref(self.table), ctypes.c_void_p(parallel))
                else:  # an older package came first
                    self.table.parallel = parallel

    def after_fork(self) -> None:
        """OpenMP would wait for the parent's threads for ever."""
        self.lock = threading.Lock()
        self.forked = True
        self.table.parallel = self.own_pool


_host = _SharedHost()
os.register_at_fork(after_in_child=_host.after_fork)


class Library:
    def __init__(self, path: Path, parallel: int | None = None) -> None:
        """`parallel` is the address of a `GOMP_parallel` whose threads are running anyway."""
        try:
            self.content = path.read_bytes()  # now, since the cache may not keep it
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise LampworkError(f"cannot load the compiled program: {error}") from error
        if (version := library.lw_interface_version()) != INTERFACE_VERSION:
            raise LampworkError(f"{path} has interface version {version}, and this Lampwork has {INTERFACE_VERSION}")
        _host.complete(library, parallel)
        if hasattr(library, "lw_limit_threads"):  # an older package has none
            library.lw_limit_threads(ctypes.byref(thread_limit))
        if hasattr(library, "lw_heed_signals"):
            library.lw_heed_signals(ctypes.byref(signals.table))
        self._library, self.host = library, ctypes.addressof(_host.table)
        run: Any = self._entry("lw_run")
        self.run: Callable[..., int] = run
        self.address_of_run = ctypes.cast(run.func, ctypes.c_void_p).value, self.host
        """What C needs to do the same as `run`."""

    @classmethod
    def from_bytes(cls, content: bytes, parallel: int | None = None) -> Library:
        """Loads a library through a private file, which nothing can evict or change while it is mapped."""
        return cls(private_library(content), parallel)

    def measure(self, slots: int) -> None:
        """Works out every size, and leaves in each cell's slot the bytes that it needs."""
        self._library.lw_measure(ctypes.c_void_p(slots))

    def player(self, serves: bool) -> EntryPoint:
        """Like `run`, for slots that are measured and cells that are placed. It makes requests only if it `serves`."""
        return self._entry("lw_play" if serves else "lw_play_alone")

    def preparer(self) -> EntryPoint:
        """Fills in the constants of a frozen program."""
        return self._entry("lw_prepare")

    def timer(self, nanoseconds: array[int], *, simulates: bool) -> EntryPoint:
        """Like `run`, and adds each launch's time to its element of `nanoseconds`."""
        parameters = ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p, ctypes.c_int
        timed = self.function("lw_simulate" if simulates else "lw_run_timed", ctypes.c_int, *parameters)
        return functools.partial(timed, nanoseconds.buffer_info()[0], self.host)

    def _entry(self, name: str) -> functools.partial[int]:
        parameters = ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p, ctypes.c_int
        return functools.partial(self.function(name, ctypes.c_int, *parameters), self.host)

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        function = self._library[name]
        function.restype, function.argtypes = result, parameters
        return function
