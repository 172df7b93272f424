"""Holds `c/calling.c` once it has been built. Until then, and where it cannot be, a call does the same in Python."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType

import torch

from lampwork.support.pytorch import aten

SOURCE = Path(__file__).parent / "c/calling.c"

native: ModuleType | None = None


def adopt(module: ModuleType) -> None:
    global native
    if native is None and (reader := aten.address_reader()):
        module.configure(*reader, torch.Tensor, torch.nn.Parameter)
        native = module
