"""A walk on fake tensors that require gradients, with one recorder listening below autograd for all of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from lampwork.frontend.aten import control
from lampwork.frontend.aten.fake_run import FakeRun, autocast_dtype
from lampwork.frontend.aten.recorder import Recorder, Rules, snapshot
from lampwork.frontend.dynamo.setup import lock
from lampwork.ir.aten_calls import AtenCall, Ref
from lampwork.ir.nodes import SourceLine
from lampwork.support.pytorch import aten
from lampwork.support.trees import map_leaves


class Recording(FakeRun):
    def __init__(self, graph: fx.GraphModule, rules: Rules, compile_branch: control.Compile) -> None:
        super().__init__(graph, rules, compile_branch)
        self.recorder = Recorder(rules, ())
        self._notes: list[tuple[SourceLine | None, torch.dtype | None]] = []
        """The source line and the autocast of each recorded call."""
        self._added: dict[int, Ref] = {}

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with (
            lock,
            _without_saved_tensor_hooks(),
            torch.autograd.set_detect_anomaly(False),
            torch.autograd.set_multithreading_enabled(False),
            super().faking(),
        ):
            self.recorder.calls, self._notes = [], []
            yield

    def constant(self, tensor: Tensor, fake: Tensor) -> Tensor:
        self.recorder.constants.setdefault(self.recorder.introduce(fake), tensor)
        return fake

    def note(self, origin: SourceLine | None) -> None:
        self._notes += [(origin, autocast_dtype(self.device_type))] * (len(self.recorder.calls) - len(self._notes))

    def describe(self, tree: Any) -> Any:
        return map_leaves(self.convert, self.recorder.describe(tree))

    def take_calls(self) -> list[AtenCall]:
        self.note(None)
        recorded = zip(self.recorder.calls, self._notes, strict=True)
        return [call.with_leaves(self.convert, *note) for call, note in recorded]

    def constants(self) -> dict[Ref, Tensor]:
        return {self.convert(snapshot(tensor, storage)): tensor for storage, tensor in self.recorder.constants.items()}

    def whole(self, storage: int) -> Ref:
        """The tensor that a storage came with."""
        return self._added.get(storage) or self.convert(self.recorder.first_seen[storage])

    def new_like(self, ref: Ref) -> Ref:
        """A new storage, for a call that is added after the walk."""
        self._added[self.recorder.storages] = new = ref.on(self.recorder.storages)
        self.recorder.storages += 1
        return new


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks, such as those of a checkpoint around the call, must not be handed fake tensors."""
    with contextlib.ExitStack() as stack:
        while hooks := aten.saved_tensor_hooks():
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield
