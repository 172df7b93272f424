"""A quicker way to the very masks that torch's dropout draws, which are otherwise a fifth of a BERT training step."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lampwork.ir import nodes
from lampwork.ir.nodes import Graph
from lampwork.support.config import Options
from lampwork.support.pytorch import aten
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import InstructionSet
from lampwork.targets.cpu.toolchain import build_library

_BERNOULLI = aten.find("bernoulli_.float")
_FEWEST_DRAWS = 2048
"""Fewer do not repay copying the generator's state."""
_STATE_BYTES = 5056

_lock = threading.Lock()


def use_own_bernoulli(graph: Graph, target: InstructionSet, options: Options) -> None:
    draws = [node for node in graph.nodes if isinstance(node, nodes.HostCall) and node.function is _BERNOULLI]
    if draws:
        bernoulli = Bernoulli(build_library((), target.flags, options, support=c_files.find("dropout.c")))
        for node in draws:
            node.function = bernoulli


class Bernoulli:
    def __init__(self, path: Path) -> None:
        self._fill = ctypes.PyDLL(str(path)).lw_bernoulli
        self._fill.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64)

    def __call__(self, target: Tensor, probability: float = 0.5, *, generator: None = None) -> Tensor:
        is_usual = target.numel() >= _FEWEST_DRAWS and target.is_contiguous() and 0 <= probability <= 1
        if generator is None and is_usual and self.agrees_with_torch:
            return target.copy_(self._draw(target.shape, probability, torch.default_generator))
        return target.bernoulli_(probability, generator=generator)

    def _draw(self, shape: Sequence[int], probability: float, generator: torch.Generator) -> Tensor:
        mask = torch.empty(shape, dtype=torch.uint8, device="cpu")
        with _lock:
            state = generator.get_state()
            self._fill(state.data_ptr(), mask.data_ptr(), mask.numel(), math.ceil(probability * 2**53))
            generator.set_state(state)
        return mask

    @functools.cached_property
    def agrees_with_torch(self) -> bool:
        """Whether our generator draws what torch's does. Some builds of torch draw with MKL instead."""
        ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
        if ours.get_state().numel() != _STATE_BYTES:
            return False
        mask = self._draw((_FEWEST_DRAWS,), 0.3, ours)
        is_same = mask.equal(torch.empty_like(mask).bernoulli_(0.3, generator=theirs))
        return is_same and ours.get_state().equal(theirs.get_state())
