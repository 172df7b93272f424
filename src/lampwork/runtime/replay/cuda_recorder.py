"""Records a graph's pieces as CUDA graphs.

The call itself is the warm-up that a capture needs, and shows which tensors outlive it. The pieces are then captured in
a second walk, which computes nothing and calls no live operator. Weights are read where they lie, so there is a set of
captures for each place that they are found in: repeated blocks have one each.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from lampwork.runtime.executable import Run
from lampwork.runtime.gpu import faults
from lampwork.runtime.replay.cuda_device import Gpu
from lampwork.runtime.replay.cuda_piece import CapturedPiece
from lampwork.runtime.replay.layouts import Outputs
from lampwork.runtime.replay.split_graph import PieceCall, SplitGraph
from lampwork.support.errors import warn_of_performance
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.cuda_graphs import collectives_so_far

MOST_PLACEMENTS = 256
"""How many sets of weight addresses a recording is captured for. Weights may never return to the same place."""


def record_on_cuda(
    gpu: Gpu, graph: SplitGraph, arguments: Sequence[Any], *, whole: bool, weights: Sequence[int]
) -> tuple[Sequence[Any], Run]:
    if not all(map(_is_plain, arguments)):
        return graph(*arguments), graph
    if whole and not any(step.needs_host for step in graph.steps):
        inputs = tuple(range(len(arguments)))
        step = PieceCall(graph, inputs, len(graph.outputs), (), is_live=False, is_fixed=True, written=graph.written)
        graph = SplitGraph((step,), tuple(range(len(arguments), len(arguments) + step.outputs)))
    others = [n for n, x in enumerate(arguments) if isinstance(x, Tensor) and n not in weights]
    recording = _Recording(gpu, graph, weights, others)
    return recording(*arguments), recording


def _is_plain(value: Any) -> bool:
    """Whether it is no more than what its memory holds, with no gradient to pass on."""
    if not isinstance(value, Tensor):
        return True
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_nested:
        return False
    return not (aten.is_lazy(value) or value.is_quantized or (value.requires_grad and torch.is_grad_enabled()))


@dataclass
class _Notes:
    """What the warm-up showed of one step."""

    outputs: Outputs | None = None
    """This is None if an output is not a plain tensor."""
    storages: dict[int, StorageWeakRef] = field(default_factory=dict)
    is_capturable: bool = False


class _Recording:
    def __init__(self, gpu: Gpu, graph: SplitGraph, weights: Sequence[int], others: Sequence[int]) -> None:
        self._gpu, self._graph, self._weights, self._others = gpu, graph, weights, others
        self._placements: dict[Hashable, list[Run]] = {}

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        faults.raise_any()  # a replay does not enter the programs, which would look
        with self._gpu.turn() as is_ours:
            if is_ours:
                placement = self._placement(arguments)
                if (runs := self._placements.get(placement)) is not None:
                    return self._graph.run_with(runs, arguments)
                if len(self._placements) < MOST_PLACEMENTS:
                    return self._record(placement, arguments)
                _warn(f"its weights have been in {MOST_PLACEMENTS} places")
        return self._graph(*arguments)

    def _placement(self, arguments: Sequence[Any]) -> Hashable:
        """The addresses that are built in, and which of the other arguments share memory."""
        weights = [arguments[n] for n in self._weights]
        fixed, memories = set(map(aten.memory_of, weights)), [aten.memory_of(arguments[n]) for n in self._others]
        others = zip(self._others, memories, strict=True)
        places = (arguments[n].data_ptr() if memory in fixed else memories.index(memory) for n, memory in others)
        return *map(Tensor.data_ptr, weights), *places

    def _record(self, placement: Hashable, arguments: Sequence[Any]) -> Sequence[Any]:
        steps = [(step, _Notes()) for step in self._graph.steps]
        outputs = self._graph.run_with([functools.partial(self._warm_up, *each) for each in steps], arguments)
        runs = [step.run for step, _ in steps]
        if all(notes.outputs is not None for _, notes in steps):
            fixed = {StorageWeakRef(arguments[n].untyped_storage()) for n in self._weights}
            self._gpu.synchronize()
            walk = [functools.partial(self._capture, runs, n, notes, fixed) for n, (_, notes) in enumerate(steps)]
            self._graph.run_with(walk, arguments)
        self._placements[placement] = runs
        return outputs

    def _warm_up(self, step: PieceCall, notes: _Notes, *inputs: Any) -> Sequence[Any]:
        may_capture = not (step.is_live or step.needs_host)
        collectives = collectives_so_far()
        outputs = self._gpu.warm_up(step.run, inputs) if may_capture else step.run(*inputs)
        if may_capture and collectives_so_far() != collectives:
            _warn("an operator in it calls a collective, and its process group could not then be destroyed")
            may_capture = False
        if all(map(_is_plain, (*inputs, *outputs))):
            devices = {x.device for x in (*inputs, *outputs) if isinstance(x, Tensor)}
            notes.is_capturable = may_capture and devices == {self._gpu.device}
            notes.outputs = Outputs(inputs, outputs)
            notes.storages = {n: StorageWeakRef(outputs[n].untyped_storage()) for n in notes.outputs.storages}
        return outputs

    def _capture(
        self, runs: list[Run], number: int, notes: _Notes, fixed: set[StorageWeakRef], *inputs: Any
    ) -> Sequence[Any]:
        """Replaces a step's run by its replay, if it can. `fixed` is the memory that stays where it is."""
        assert notes.outputs is not None
        if notes.is_capturable:
            tensors = ((n, x) for n, x in enumerate(inputs) if isinstance(x, Tensor))
            moving = [n for n, x in tensors if StorageWeakRef(x.untyped_storage()) not in fixed]
            kept = [n for n, storage in notes.storages.items() if not storage.expired()]
            try:
                piece = CapturedPiece(self._gpu, self._graph.steps[number], inputs, moving, kept)
            except RuntimeError as error:
                _warn(f"its capture failed: {error.__context__ or error}")
            else:
                if not piece.splits_an_alias:
                    runs[number], pooled, piece.pooled = piece, piece.pooled, {}
                    fixed.update(map(StorageWeakRef, pooled.values()))
                    return piece.outputs.unwritten(inputs, pooled)
        return notes.outputs.unwritten(inputs, {})


def _warn(reason: str) -> None:
    warn_of_performance(f"a piece runs without a CUDA graph, because {reason}")
