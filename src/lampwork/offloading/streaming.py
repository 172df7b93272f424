"""Offload for a model that runs on an accelerator: a group is there from when it is called until another one is.

Hooks do the moving, outside the blocks' `forward`, so compiled blocks see plain weights on the device and share their
graphs. Between calls every group is at rest and no copy is under way, so weights may be read and written as ever.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lampwork.offloading import absent
from lampwork.offloading.files import Pages
from lampwork.offloading.groups import Group
from lampwork.offloading.order import Order
from lampwork.offloading.transfers import Transfers
from lampwork.support.pytorch.subclasses import copy_parts, get_data, is_wrapper, parts, set_data

_outside_graphs: Callable[[Any], Any] = torch.compiler.disable(
    reason="offload moves weights to the device here, between graphs; use compile_repeated_blocks"
)


class _Stamp(NamedTuple):
    """Tells whether a weight has been replaced or written."""

    addresses: list[int]
    versions: list[int]

    @classmethod
    def of(cls, weight: Tensor, values: Tensor | None = None) -> _Stamp:
        """With `values`, the stamp that it will have once they are its data."""
        held = parts(weight if values is None else values).values()
        counted = [weight, *held] if is_wrapper(weight) else [weight]
        return cls([part.data_ptr() for part in held], [0 if one.is_inference() else one._version for one in counted])


def _checksum(values: Tensor) -> Tensor:
    """The sum of each part's words, on the device. In 32 bits, doubling 512 floats would leave it as it was."""

    def total(part: Tensor) -> Tensor:
        word = torch.uint8 if part.nbytes % 8 or not part.nbytes else torch.int64
        return part.as_strided((part.numel(),), (1,)).view(word).sum()

    return torch.stack([total(part) for part in parts(values).values()])


class _Visit(NamedTuple):
    weight: Tensor
    resting: Tensor
    arrived: _Stamp
    checksum: Tensor
    """Shows a write that torch has not counted, such as one through `.data`."""

    def end(self) -> None:
        now, resting = _Stamp.of(self.weight), self.resting
        if now != self.arrived or not torch.equal(_checksum(get_data(self.weight)), self.checksum):
            with torch.inference_mode(resting.is_inference()):
                changed = get_data(self.weight).to(resting.device)
                if now.addresses == self.arrived.addresses:
                    copy_parts(resting, changed)
                else:
                    resting = changed
        set_data(self.weight, resting)


class _Prefetch(NamedTuple):
    stamps: list[_Stamp]
    receive: Callable[[], list[Tensor]]


class Streamer:
    def __init__(
        self,
        groups: Sequence[Group],
        staying: set[Tensor],
        pages: Mapping[Tensor, Pages],
        device: torch.device,
        prefetch: bool,
        non_blocking: bool,
    ) -> None:
        self._groups, self._staying, self._device, self._prefetches = groups, staying, device, prefetch
        self._non_blocking, self._transfers = non_blocking, Transfers.to(device, pages, non_blocking)
        self._order = Order(len(groups), wraps=False)  # a copy made between calls could go stale
        self._turn = threading.RLock()
        """Held once for each of `_open`, so calls from several threads take turns."""
        self._open: list[_Gate] = []
        self._caller: int | None = None
        self._present: dict[int, list[_Visit]] = {}
        self._coming: _Prefetch | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy of the model is offloaded too, to memory."""
        return self._groups, self._staying, {}, self._device, self._prefetches, self._non_blocking

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Streamer.__init__(self, *state)

    def install(self, model: nn.Module) -> list[Any]:
        """Hooks each group's modules, and those around them, any of which a call may start at. Returns the handles."""
        self._transfers.prepare(list(self._all_weights()))
        numbers = {module: number for number, group in enumerate(self._groups) for module in group.modules}
        handles = []
        for module in model.modules():
            if not numbers.keys().isdisjoint(module.modules()):
                gate = _Gate(self, numbers.get(module))
                handles.append(module.register_forward_pre_hook(gate.before, prepend=True))
                handles.append(module.register_forward_hook(gate.after, always_call=True))
        return handles

    def enter(self, gate: _Gate) -> None:
        with self._turn:
            if self._open[:1] == [gate]:  # Ctrl-C ended the last call, and torch runs no hook for that
                self.settle()
            self._turn.acquire()
            self._caller = threading.get_ident()
            self._open.append(gate)
            if len(self._open) == 1:
                absent.mark(self._all_weights(), self._device)
            if gate.group is not None and gate.group not in self._present:
                self._bring(gate.group)

    def leave(self, gate: _Gate) -> None:
        """Torch calls this after an exception too, even one that came before `enter`."""
        if self._caller == threading.get_ident() and gate in self._open:
            self._close(self._open.index(gate))

    def settle(self) -> None:
        """Ends a call that was interrupted, or waits for another thread's."""
        with self._turn:
            if self._open:
                self._close(0)

    def _close(self, depth: int) -> None:
        closed, self._open = self._open[depth:], self._open[:depth]
        try:
            if not self._open:
                self._coming = None
                self._rest_idle_groups()
                absent.unmark(self._all_weights())
                self._transfers.settle()
        finally:
            for _ in closed:
                self._turn.release()

    def _bring(self, group: int) -> None:
        weights = self._weights(group)
        absent.require_no_gradient(weights, self._device)
        self._rest_idle_groups()
        if not self._coming or self._coming.stamps != list(map(_Stamp.of, weights)):
            self._coming = None  # first, to free its memory
            self._coming = self._start(weights)
        coming, self._coming = self._coming, None
        copies, visits = coming.receive(), self._present.setdefault(group, [])
        absent.unmark(weights)
        for weight, copy in zip(weights, copies, strict=True):
            visits.append(_Visit(weight, get_data(weight), _Stamp.of(weight, copy), _checksum(copy)))
            set_data(weight, copy)

        self._order.arrive(group)
        following = self._order.following if self._prefetches and len(self._open) > 1 else None
        if following is not None and following not in self._present:
            self._coming = self._start(self._weights(following))

    def _start(self, weights: Sequence[Tensor]) -> _Prefetch:
        receive = self._transfers.start(weights)  # first, since taking an absent weight's data counts as a write
        return _Prefetch(list(map(_Stamp.of, weights)), receive)

    def _rest_idle_groups(self) -> None:
        for group in self._present.keys() - {gate.group for gate in self._open}:
            for visit in self._present[group]:
                visit.end()
            absent.mark((visit.weight for visit in self._present.pop(group)), self._device)

    def _weights(self, group: int) -> list[Tensor]:
        """Looked up each time, since an adapter may have been added or a weight replaced."""
        return [weight for weight in self._groups[group].present_weights() if weight not in self._staying]

    def _all_weights(self) -> Iterator[Tensor]:
        return (weight for group in range(len(self._groups)) for weight in self._weights(group))


class _Gate:
    """The hooks of one module."""

    def __init__(self, streamer: Streamer, group: int | None) -> None:
        self.streamer, self.group = streamer, group

    @_outside_graphs
    def before(self, *_: Any) -> None:
        self.streamer.enter(self)

    @_outside_graphs
    def after(self, *_: Any) -> None:
        self.streamer.leave(self)
