"""Copies weights to the device that computes. For CUDA, a thread makes the copies on a side stream.

PyTorch's rules for that:

- A copy overlaps with compute only if its source is pinned. Torch keeps a pinned buffer until the copy is done, but
  nobody may write to it before then.
- The stream that computes must wait for the copy.
- The allocator must be told that this stream uses memory which the side stream allocated, or it would reuse it early.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, get_device_module

from lampwork.offloading import pinning
from lampwork.offloading.files import Pages
from lampwork.support.pytorch.subclasses import get_data, map_parts, parts


class Transfers:
    """Copies for a device without streams. Each copy is made when it is needed."""

    def __init__(self, device: torch.device, pages: Mapping[Tensor, Pages], non_blocking: bool = False) -> None:
        self._device, self._pages, self._non_blocking = device, pages, non_blocking
        self._slabs: list[Tensor] = []
        """The pinned memory is kept, since a copy may still be reading a weight that has been replaced."""

    @staticmethod
    def to(device: torch.device, pages: Mapping[Tensor, Pages], non_blocking: bool) -> Transfers:
        return _SideStream(device, pages, non_blocking) if device.type == "cuda" else Transfers(device, pages)

    def prepare(self, weights: Sequence[Tensor]) -> None:
        """Pins those that rest in memory, if that helps."""
        if self._non_blocking:
            self._slabs += pinning.pin([weight for weight in weights if weight not in self._pages])

    def start(self, weights: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Returns what gives the copies, ready for the caller's current stream."""
        sources = self._sources(weights)
        return lambda: [self._copy(*source) for source in sources]

    def settle(self) -> None:
        """Afterwards no copy is reading a weight. It does not wait for the last group's compute."""

    def _sources(self, weights: Sequence[Tensor]) -> list[tuple[Tensor, Pages | None]]:
        return [(get_data(weight), self._pages.get(weight)) for weight in weights]

    def _copy(self, source: Tensor, pages: Pages | None) -> Tensor:
        if pages:
            pages.file.require_unchanged()
        # Guards tell inference tensors from others, so a copy is whichever its source is, on any thread.
        with torch.inference_mode(source.is_inference()):
            staged = map_parts(Tensor.pin_memory, source) if self._non_blocking and source.is_cpu else source
            copy = staged.to(self._device, non_blocking=self._non_blocking)
        if pages:
            pages.release()
        return copy


class _SideStream(Transfers):
    def __init__(self, device: torch.device, pages: Mapping[Tensor, Pages], non_blocking: bool) -> None:
        super().__init__(device, pages, non_blocking)
        self._cuda: Any = get_device_module(device)
        self._side = self._cuda.Stream(device)
        self._worker = ThreadPoolExecutor(1, "lampwork-transfers")

    def start(self, weights: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        computed = self._cuda.current_stream(self._device).record_event()
        work = self._worker.submit(self._copy_all, self._sources(weights), computed)

        def receive() -> list[Tensor]:
            copies, done = work.result()
            stream = self._cuda.current_stream(self._device)
            stream.wait_event(done)
            for copy in copies:
                for part in parts(copy).values():
                    part.record_stream(stream)
            return copies

        return receive

    def settle(self) -> None:
        self._worker.submit(self._side.synchronize).result()

    def _copy_all(self, sources: Sequence[tuple[Tensor, Pages | None]], computed: Any) -> tuple[list[Tensor], Any]:
        # Python runs ahead of the GPU, and a dropped group's memory is free only once the GPU has caught up.
        # Without this wait, the whole model could be there at once.
        computed.synchronize()
        with self._cuda.stream(self._side):
            return [self._copy(*source) for source in sources], self._side.record_event()
