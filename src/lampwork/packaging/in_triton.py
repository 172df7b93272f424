"""Runs a package that the triton backend built. It imports neither Triton nor any of torch's compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lampwork.packaging import container, in_torch
from lampwork.packaging.on_device import OnDevice


class InTriton(OnDevice):
    def __init__(self, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
        needs = manifest["torch"]
        super().__init__(manifest, needs["triton"], members[container.TRITON_CHECKS])
        in_torch.load_operator_libraries(needs, members)
        self._program = in_torch.decode_program(needs, members, gpu=self._device)

    def _run(self, symbols: Sequence[int], tensors: list[Tensor], threads: int) -> Sequence[Tensor]:
        with torch.no_grad():
            return self._program(*symbols, *tensors)
