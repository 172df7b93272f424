"""One piece as a CUDA graph, which has its addresses built in.

An input that may move is copied into a buffer before each replay, and back if the piece writes to it. An output that
outlives the call is copied out. Buffers and outputs lie in the pool, and the piece does not own them, so that later
captures can reuse their memory.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lampwork.runtime.replay.cuda_device import Gpu
from lampwork.runtime.replay.layouts import Layout, Outputs
from lampwork.runtime.replay.split_graph import PieceCall
from lampwork.support.pytorch import aten


class CapturedPiece:
    def __init__(
        self, gpu: Gpu, step: PieceCall, inputs: Sequence[Any], moving: Collection[int], kept: Collection[int]
    ) -> None:
        """Captures the step, and computes nothing. `moving` are positions of inputs, and `kept` of outputs."""
        tensors = {n: x for n, x in enumerate(inputs) if isinstance(x, Tensor)}
        # Outside inference mode, and each with a version of its own, which tells of writes that the step omits.
        with torch.inference_mode(False):
            static = {n: _alias(x) for n, x in tensors.items() if n not in moving}
        with gpu.capturing() as self._graph:
            with torch.inference_mode(False), aten.new_memory_unfilled():
                static |= {n: _buffer_like(tensors[n]) for n in moving}
            versions = {n: aten.version_of(x) for n, x in static.items()}
            arguments = [static.get(n, x) for n, x in enumerate(inputs)]
            outputs = step.run(*arguments)

        self._versioned = [n for n, x in static.items() if aten.version_of(x) != versions[n]]
        written = step.written.union(self._versioned)
        self._copied_back = [n for n in moving if n in written]
        self.outputs = Outputs(arguments, outputs)
        self.pooled = {n: outputs[n].untyped_storage() for n in self.outputs.storages if n not in kept}
        """Its outputs' memory. The recorder takes it, and holds it while later pieces need it."""
        with torch.inference_mode(False):
            self._buffers = {n: Layout.of(static[n]).on(_unowned(static[n])) for n in moving}
            self._staying = self.outputs.tensors_on({n: _unowned(outputs[n]) for n in self.pooled})
            self._leaving = {n: _as_bytes(_unowned(outputs[n])) for n in self.outputs.storages if n in kept}

        memories = {n: aten.memory_of(x) for n, x in tensors.items()}
        self.splits_an_alias = any(
            n != other and memories[n] == memories[other] and (n in moving or other in moving)
            for n in written
            for other in tensors
        )
        """Whether it writes to memory that it also reads through a copy, and so must not be replayed."""

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        for position, buffer in self._buffers.items():
            _copy(inputs[position], buffer)
        self._graph.replay()
        for position in self._copied_back:
            _copy(self._buffers[position], _alias(inputs[position]))
        aten.note_writes([inputs[position] for position in self._versioned])
        copies = {n: memory.clone().untyped_storage() for n, memory in self._leaving.items()}
        return self.outputs.complete(inputs, self._staying | self.outputs.tensors_on(copies))


def _alias(tensor: Tensor) -> Tensor:
    """A view with a version counter of its own, so that autograd does not see a write to it."""
    return Layout.of(tensor).on(tensor.untyped_storage())


def _buffer_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _unowned(tensor: Tensor) -> UntypedStorage:
    return aten.without_ownership(tensor.untyped_storage())


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return Layout(torch.uint8, (storage.nbytes(),), (1,), 0).on(storage)


def _copy(source: Tensor, target: Tensor) -> None:
    if 0 in target.stride():  # torch refuses to write to what is broadcast
        distinct = tuple(slice(None if stride else 1) for stride in target.stride())
        source, target = source[distinct], target[distinct]
    target.copy_(source.detach() if source.requires_grad else source)
