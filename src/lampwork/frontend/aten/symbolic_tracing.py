"""What every trace that runs outside Dynamo needs around it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._dynamo.convert_frame import compile_lock

from lampwork.frontend.aten.size_arithmetic import Budget, quick_arithmetic
from lampwork.support.garbage import collector_paused


@contextlib.contextmanager
def symbolic_tracing() -> Iterator[None]:
    """It patches torch for all threads, so it holds the lock that Dynamo's traces do."""
    with compile_lock, collector_paused(), quick_arithmetic(Budget()):
        yield
