"""A quicker way to the very masks that torch's dropout draws, which are otherwise a fifth of a BERT training step."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lampwork.store.scratch import private_library

_FEWEST_DRAWS = 2048
"""Fewer do not repay copying the generator's state."""
_STATE_BYTES = 5056

_lock = threading.Lock()


@dataclass(eq=False)
class Bernoulli:
    library: bytes = field(repr=False)
    """What `dropout.c` compiles to."""

    def __post_init__(self) -> None:
        path = private_library(self.library)
        self._fill = ctypes.PyDLL(str(path)).lw_bernoulli
        self._fill.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64)

    def __call__(self, target: Tensor, probability: float = 0.5, *, generator: None = None) -> Tensor:
        is_usual = target.numel() >= _FEWEST_DRAWS and target.is_contiguous() and 0 <= probability <= 1
        if generator is None and is_usual and self.agrees_with_torch:
            mask = target if target.dtype == torch.bool else torch.empty_like(target, dtype=torch.bool)
            return target.copy_(self._draw(mask, probability, torch.default_generator))
        return target.bernoulli_(probability, generator=generator)

    def _draw(self, mask: Tensor, probability: float, generator: torch.Generator) -> Tensor:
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
        mask = self._draw(torch.empty(_FEWEST_DRAWS, dtype=torch.bool, device="cpu"), 0.3, ours)
        is_same = mask.equal(torch.empty_like(mask).bernoulli_(0.3, generator=theirs))
        return is_same and ours.get_state().equal(theirs.get_state())
