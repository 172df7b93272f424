"""Puts a model's weights on disk, or finds them there."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from lampwork.errors import OffloadError
from lampwork.offloading import files
from lampwork.offloading.files import Pages, WeightFile
from lampwork.offloading.groups import Group


def open_missing_weights(model: nn.Module, directory: Path) -> dict[Tensor, Pages]:
    """Gives each tensor that is on the meta device its values from the user's files, or changes nothing."""
    names: defaultdict[Tensor, list[str]] = defaultdict(list)
    for alias, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if tensor.is_meta:
            names[tensor].append(alias)
    if not names:
        return {}
    wanted = {alias for aliases in names.values() for alias in aliases}
    holders: dict[str, WeightFile] = {}
    for file in map(WeightFile, sorted(directory.glob("*.safetensors"))):
        for held in sorted(wanted.intersection(file.places)):
            if holders.setdefault(held, file) is not file:
                raise OffloadError(f"{held} is in both {holders[held].path} and {file.path}; keep one checkpoint there")

    found, pages = {}, {}
    for tensor, aliases in names.items():
        if (name := next((alias for alias in aliases if alias in holders), None)) is None:
            raise OffloadError(f"{aliases[0]} is on the meta device, and no safetensors file in {directory} has it")
        if (mapped := holders[name].tensor(name)).shape != tensor.shape:
            shapes = f"{tuple(tensor.shape)} in the model, but {tuple(mapped.shape)}"
            raise OffloadError(f"{name} is {shapes} in {holders[name].path}")
        is_parameter = isinstance(tensor, nn.Parameter)
        found[tensor] = (
            nn.Parameter(mapped, tensor.requires_grad and mapped.is_floating_point()) if is_parameter else mapped
        )
        pages[found[tensor]] = Pages(holders[name], name)
    for tensor, aliases in names.items():
        for owner, _, attribute in (alias.rpartition(".") for alias in aliases):
            setattr(model.get_submodule(owner), attribute, found[tensor])
    return pages


class Folder:
    """Holds only files that Lampwork wrote, and is removed with this object."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix="lampwork-offload-", dir=directory))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def write_weights(
    model: nn.Module, groups: Sequence[Group], folder: Folder, known: Container[Tensor]
) -> dict[Tensor, Pages]:
    """Those that are not `known` to be on disk. No weight is moved until all have been written."""
    names = {weight: name for name, weight in model.named_parameters()}
    written = []
    for number, group in enumerate(groups):
        if own := [weight for weight in group.weights if weight not in known and files.can_store(weight)]:
            path = folder.path / f"group-{number}.safetensors"
            files.write(path, {names[weight]: weight.detach().permute(weight.dim_order()) for weight in own})
            written.append((WeightFile(path), own))

    pages: dict[Tensor, Pages] = {}
    for file, own in written:
        for weight in own:
            order = torch.tensor(weight.dim_order(), dtype=torch.int64).argsort().tolist()
            weight.data = file.tensor(names[weight]).permute(order)
            pages[weight] = Pages(file, names[weight])
    return pages
