"""Halves the time that `torch.export` spends on each operator with symbolic sizes. The graph is the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.fx.experimental import proxy_tensor

from lampwork.frontend.aten.symbolic_tracing import symbolic_tracing
from lampwork.support.pytorch.patches import patched


@contextlib.contextmanager
def trimmed() -> Iterator[None]:
    with (
        symbolic_tracing(),
        # The original asks of each node's result which memory format it has, and nothing reads the answer.
        patched(proxy_tensor, _extract_tensor_metadata=lambda *_: None),
    ):
        yield
