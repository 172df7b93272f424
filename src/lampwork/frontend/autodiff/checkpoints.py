"""Traces a region of `torch.utils.checkpoint`. The backward pass runs it again, on the same random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint, noop_context_fn

from lampwork.frontend.autodiff.recording import Recording
from lampwork.ir.aten_calls import Unlowerable
from lampwork.support.pytorch import aten

POLICY = "_checkpoint_context_fn"
"""The key of a region's `meta` under which Dynamo keeps the user's `context_fn`."""


def run_checkpointed(recording: Recording, region: fx.GraphModule, arguments: Sequence[Any]) -> Any:
    """A selective policy's modes lie above the recorder, so what they keep is not recorded a second time."""
    state, tensors = _random_state(recording), [x for x in arguments if isinstance(x, Tensor)]
    before = aten.versions(tensors)
    first_time, later = region.meta.get(POLICY, noop_context_fn)()

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        if any(old == kept != new for old, kept, new in zip(before, after, aten.versions(tensors), strict=True)):
            raise Unlowerable("it writes to an input of a checkpoint")
        now = _random_state(recording)
        recording.recorder.record(torch.set_rng_state, (state,), {}, None)
        try:
            with later:
                yield
        finally:
            recording.recorder.record(torch.set_rng_state, (now,), {}, None)

    # Dynamo makes inputs of buffers too, and `checkpoint` would refuse a region that updates one.
    result = checkpoint(
        lambda: recording.run(region, arguments),
        use_reentrant=False,
        preserve_rng_state=False,
        determinism_check="none",
        context_fn=lambda: (first_time, _Reusable(again)),
    )
    after = aten.versions(tensors)
    return result


def _random_state(recording: Recording) -> Any:
    with _disable_current_modes():
        real = torch.get_rng_state()
        with recording.fake_mode:
            fake = torch.empty(real.shape, dtype=real.dtype)
    return recording.recorder.record(torch.get_rng_state, (), {}, fake)


class _Reusable(contextlib.ExitStack):
    """`checkpoint` enters one context for every backward pass, and a generator's can be entered only once."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Any:
        return self.enter_context(self._make())
