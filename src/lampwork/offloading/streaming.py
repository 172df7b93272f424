"""Offload for a model that runs on an accelerator: a group is copied there before its modules run, and dropped after.

The next group is copied meanwhile on a side stream. PyTorch's rules for that are three. The source must be pinned for
the copy to overlap, the stream that computes must wait for the copy, and the allocator must be told that this stream
uses memory which the side stream allocated.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lampwork.compat.state import opaque_to_dynamo
from lampwork.errors import UnsupportedError
from lampwork.offloading.files import Pages
from lampwork.offloading.groups import Group
from lampwork.offloading.order import Order


class _Copies(NamedTuple):
    tensors: list[Tensor]
    done: Any
    """An event, if a side stream makes them."""


class Streamer:
    def __init__(
        self,
        groups: Sequence[Group],
        pages: dict[Tensor, Pages],
        device: torch.device,
        *,
        prefetch: bool,
        non_blocking: bool,
    ) -> None:
        self._groups, self._pages, self._device, self._non_blocking = groups, pages, device, non_blocking
        self._accelerator: Any = torch.get_device_module(device) if device.type == "cuda" else None
        self._side = self._accelerator.Stream(device) if prefetch and self._accelerator else None
        self._worker = ThreadPoolExecutor(1, "lampwork-prefetch")
        self._order = Order(len(groups), wraps=False)  # a copy made between calls could go stale
        self._coming: dict[int, Future[_Copies]] = {}
        self._resting: dict[int, list[tuple[Tensor, int]]] = {}
        """For each group that is on the device, its weights' tensors at rest, with their versions then."""
        self._users = [0] * len(groups)
        self._lock = threading.RLock()
        if self._accelerator and non_blocking:
            for weight in (weight for group in groups for weight in group.weights):
                if weight.is_cpu and weight not in pages:
                    weight.data = weight.data.pin_memory()

    def enter(self, group: int) -> None:
        with self._lock:
            self._users[group] += 1  # first, since `leave` is called even if this raises
            weights = self._groups[group].weights
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
                raise UnsupportedError(
                    f"a weight that is offloaded from {self._device} has no gradient; use torch.no_grad()"
                )
            if group in self._resting:
                return
            self._order.arrive(group)
            coming = self._coming.pop(group, None)
            copies = coming.result() if coming else self._copy(group, [weight.data for weight in weights], None)
            if copies.done:
                stream = self._accelerator.current_stream(self._device)
                stream.wait_event(copies.done)
                for tensor in copies.tensors:
                    tensor.record_stream(stream)
            self._resting[group] = [(weight.data, _version(weight)) for weight in weights]
            for weight, tensor in zip(weights, copies.tensors, strict=True):
                weight.data = tensor
            self._prefetch(self._order.following)

    def _prefetch(self, group: int | None) -> None:
        self._coming = {}
        if self._side and group is not None and group not in self._resting:
            sources = [weight.data for weight in self._groups[group].weights]
            self._coming[group] = self._worker.submit(self._copy, group, sources, self._side)

    def _copy(self, group: int, sources: list[Tensor], stream: Any) -> _Copies:
        tensors = []
        with self._accelerator.stream(stream) if stream else contextlib.nullcontext():
            for weight, source in zip(self._groups[group].weights, sources, strict=True):
                if pages := self._pages.get(weight):
                    pages.file.require_unchanged()
                    # Torch keeps a pinned buffer of its own making until the copies from it are done.
                    source = source.pin_memory() if stream else source
                tensors.append(source.to(self._device, non_blocking=self._non_blocking))
                if pages:
                    pages.release()
            return _Copies(tensors, stream.record_event() if stream else None)

    def leave(self, group: int, *, is_last: bool) -> None:
        with self._lock:
            self._users[group] -= 1
            if is_last and not self._users[group]:
                self._put_to_rest(group)

    def _put_to_rest(self, group: int) -> None:
        for weight, (resting, version) in zip(self._groups[group].weights, self._resting.pop(group, ()), strict=False):
            if _version(weight) != version:
                resting.copy_(weight.data)
            weight.data = resting

    def finish(self) -> None:
        """After a call of the whole model, however it ended."""
        with self._lock:
            self._coming = {}
            for group in [group for group in self._resting if not self._users[group]]:
                self._put_to_rest(group)


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def install(model: nn.Module, groups: Sequence[Group], streamer: Streamer) -> list[Any]:
    """A block's parts are hooked too, since some models call one from outside the block. Returns the hooks' handles."""
    handles = [model.register_forward_hook(torch.compiler.disable(lambda *_: streamer.finish()), always_call=True)]
    for number, group in enumerate(groups):
        for block in group.modules:
            for module in (one for one in block.modules() if any(True for _ in one.parameters())):
                hooks = _Hooks(
                    streamer,
                    number,
                    is_block=module is block,
                    is_last=block is group.modules[-1] or module is not block,
                )
                handles.append(module.register_forward_pre_hook(hooks.before, prepend=True))
                handles.append(module.register_forward_hook(hooks.after, always_call=True))
    return handles


class _Hooks:
    """Those of a part do nothing in compiled code, which runs inside its block."""

    def __init__(self, streamer: Streamer, group: int, *, is_block: bool, is_last: bool) -> None:
        self._is_block = is_block
        self._enter = torch.compiler.disable(lambda: streamer.enter(group))
        self._leave = torch.compiler.disable(lambda: streamer.leave(group, is_last=is_last))

    @opaque_to_dynamo
    def before(self, *_: Any) -> None:
        if self._is_block or not torch.compiler.is_compiling():
            self._enter()

    @opaque_to_dynamo
    def after(self, *_: Any) -> None:
        if self._is_block or not torch.compiler.is_compiling():
            self._leave()
