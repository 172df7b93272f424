"""Lets Python's signal handlers run between the kernels of a long call, so that Ctrl-C stops it."""

from __future__ import annotations

import ctypes
import os
import threading

_FUNCTIONS = ("PyGILState_Ensure", "PyErr_CheckSignals", "PyErr_Fetch", "PyGILState_Release")


class _Signals(ctypes.Structure):
    """`lw_signals`, of `runtime/c/program.h`."""

    _fields_ = (("functions", ctypes.c_void_p * 4), ("thread", ctypes.c_void_p), ("error", ctypes.c_void_p * 3))


table = _Signals(
    tuple(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _FUNCTIONS), threading.main_thread().ident
)
os.register_at_fork(after_in_child=lambda: setattr(table, "thread", threading.get_ident()))


def interruption() -> BaseException:
    """What the handler raised that stopped a call."""
    try:
        ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, table.error))
    except BaseException as error:
        return error
    raise AssertionError("an interrupted call leaves an error")
