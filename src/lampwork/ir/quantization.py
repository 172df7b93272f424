"""What int8 weights are: each run of 32 along a product's depth is whole multiples of one bfloat16 scale."""

from __future__ import annotations

import torch
from torch import Tensor

GROUP = 32
_LARGEST = 127


def quantized(weight: Tensor) -> Tensor:
    """The float32 values that `[..., depth, columns]` has once it is quantized."""
    depth = weight.shape[-2]
    groups = torch.nn.functional.pad(weight.float(), (0, 0, 0, -depth % GROUP)).unflatten(-2, (-1, GROUP))
    exact = groups.abs().amax(-2, keepdim=True) / _LARGEST
    scale = ((exact.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)  # rounded up, so that nothing clips
    steps = torch.where(scale > 0, groups / scale, 0).round()
    return torch.flatten(steps * scale, -3, -2)[..., :depth, :]
