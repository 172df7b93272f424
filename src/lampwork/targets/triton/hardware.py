"""What the generator knows of a GPU."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

from lampwork.runtime.gpu.devices import capability_of
from lampwork.support.errors import UnsupportedError

OLDEST_CAPABILITY = 80
"""The first with bfloat16 and asynchronous copies."""
_SHARED_BYTES = {80: 163 << 10, 87: 163 << 10, 90: 227 << 10, 100: 227 << 10, 103: 227 << 10}
_LEAST_SHARED_BYTES = 99 << 10


class Hardware(NamedTuple):
    capability: int
    """As in 90 for sm_90, or 0 for the interpreter."""
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> Hardware:
        if (capability := capability_of(device)) < OLDEST_CAPABILITY or torch.version.hip:
            name = torch.cuda.get_device_name(device)
            raise UnsupportedError(
                f"the triton backend needs an NVIDIA GPU of sm_{OLDEST_CAPABILITY} or later, not {name}"
            )
        return cls(capability, torch.cuda.get_device_properties(device).multi_processor_count)

    @property
    def shared_bytes(self) -> int:
        """The most that one program may take."""
        return _SHARED_BYTES.get(self.capability, _LEAST_SHARED_BYTES)

    @property
    def starts_kernels_early(self) -> bool:
        return self.capability >= 90


INTERPRETED = Hardware(0, 4)
"""Few multiprocessors give few large tiles, which is what the interpreter is quickest at."""


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
