"""Runs a package that the inductor backend built."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lampwork.packaging import container, in_torch, sites
from lampwork.packaging.on_device import OnDevice
from lampwork.store import private_copy
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import aten
from lampwork.targets.cpu.instruction_sets import cpu_features
from lampwork.targets.inductor import aoti
from lampwork.targets.inductor.aoti_hosting import dense, dense_copy

_ALIGNMENT = 16
"""What Inductor's kernels for a GPU assume of an input's address."""


class InInductor(OnDevice):
    def __init__(self, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
        needs, built = manifest["torch"], manifest["torch"]["inductor"]
        in_torch.require_version(needs, "its code from Inductor binds")
        if missing := sorted(set(built["cpu_features"]) - cpu_features()):
            raise PackageError(f"its code from Inductor needs a CPU with {', '.join(missing)}")
        super().__init__(manifest, built, members[container.INDUCTOR_CHECKS])
        in_torch.load_operator_libraries(needs, members)
        called, self._orders = [sites.decode(site, self._device) for site in built["sites"]], built["input_orders"]
        try:
            self._runner = aoti.Runner(_unpack(members), self._device, called)
        except RuntimeError as error:
            raise PackageError(f"its code from Inductor cannot be loaded: {error}") from None

    def _conforming(self, inputs: Iterable[Tensor]) -> Iterable[Tensor]:
        return map(_conforming, inputs, self._orders)

    def _run(self, symbols: Sequence[int], tensors: list[Tensor], threads: int) -> Sequence[Tensor]:
        return _apart(self._runner(symbols, tensors, threads))


def _unpack(members: Mapping[str, bytes]) -> Path:
    library, calls = members[container.INDUCTOR_LIBRARY], members[container.INDUCTOR_CALLS]
    stem = hashlib.sha256(library + calls).hexdigest()
    if calls:
        private_copy(f"{stem}.json", calls)
    return private_copy(f"{stem}.so", library)


def _conforming(tensor: Tensor, order: list[int]) -> Tensor:
    is_aligned = tensor.data_ptr() % (_ALIGNMENT if tensor.is_cuda else tensor.itemsize) == 0
    return (dense if is_aligned else dense_copy)(tensor, order)


def _apart(outputs: list[Tensor]) -> list[Tensor]:
    """Inductor may give one buffer for two outputs that are equal."""
    firsts: dict[int, int] = {}
    return [one if firsts.setdefault(aten.memory_of(one), n) == n else one.clone() for n, one in enumerate(outputs)]
