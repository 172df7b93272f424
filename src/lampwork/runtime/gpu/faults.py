"""How a check that fails on a GPU becomes an exception, with no call waiting for the device.

The kernel writes the check's number to a flag in the host's memory, and every call looks at that flag.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import threading
from collections.abc import Callable, Sequence
from typing import ClassVar

from lampwork.runtime.script import Failure

FLAG_WORDS = 5
"""The number of the first check to fail, and those for its message."""
_LATE = " (A GPU reports this late, so it may be from an earlier call.)"


class Faults:
    all: ClassVar[list[Faults]] = []

    def __init__(self, address: int, wait: Callable[[], object] | None = None) -> None:
        """`wait` returns once the device has written all that it will. None means that it always has."""
        self.address, self.flag, self._wait = address, (ctypes.c_int64 * FLAG_WORDS).from_address(address), wait
        self._failures: list[Failure] = []
        self._firsts: dict[tuple[Failure, ...], int] = {}
        self._lock = threading.Lock()
        self.flag[0] = 0
        self.all.append(self)

    def enrol(self, failures: Sequence[Failure]) -> int:
        """Returns what a program must add to the numbers of its checks."""
        with self._lock:
            if (first := self._firsts.setdefault(tuple(failures), len(self._failures))) == len(self._failures):
                self._failures += failures
            return first

    def raise_any(self) -> None:
        if not self.flag[0]:
            return
        if self._wait:
            self._wait()
        with self._lock:
            (number, *details), self.flag[0] = self.flag, 0
        if number:  # or another thread has raised it
            error = self._failures[number - 1].with_details(details)
            if self._wait:
                error.args = (error.args[0] + _LATE,)
            raise error


def raise_any() -> None:
    for faults in Faults.all:
        faults.raise_any()


def is_late(error: BaseException) -> bool:
    return bool(error.args) and isinstance(error.args[0], str) and error.args[0].endswith(_LATE)


@atexit.register
def _report_the_last() -> None:
    try:
        raise_any()
    except Exception as error:
        logging.getLogger("lampwork").error(
            "a compiled call failed on the GPU, and no later one could raise it: %r", error
        )
