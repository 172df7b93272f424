"""When garbage is collected, and when freed memory goes back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """It would slow a trace, and could spoil a CUDA capture by freeing another graph."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def release_free_memory() -> None:
    """glibc keeps what has been freed, and one thread cannot reuse what another allocated, such as a loader's."""
    with contextlib.suppress(AttributeError):  # other C libraries return it by themselves
        ctypes.CDLL(None).malloc_trim(0)
