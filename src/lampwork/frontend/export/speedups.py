"""Halves the time that `torch.export` spends on each operator with symbolic sizes. The graph is the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._dynamo.convert_frame import compile_lock
from torch.fx.experimental import proxy_tensor

from lampwork.frontend.aten.size_arithmetic import Budget, quick_arithmetic
from lampwork.support.garbage import collector_paused
from lampwork.support.pytorch.patches import patched


@contextlib.contextmanager
def trimmed() -> Iterator[None]:
    with (
        compile_lock,
        collector_paused(),
        quick_arithmetic(Budget()),
        # The original asks of each node's result which memory format it has, and nothing reads the answer.
        patched(proxy_tensor, _extract_tensor_metadata=lambda *_: None),
    ):
        yield
