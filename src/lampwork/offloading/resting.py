"""Puts a model's weights on disk, or finds them there."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from lampwork.offloading import files, pretrained
from lampwork.offloading.files import Pages, WeightFile
from lampwork.offloading.groups import Group
from lampwork.support.errors import OffloadError
from lampwork.support.pytorch.subclasses import get_data, is_wrapper, map_parts, parts, set_data


class Folder:
    """Holds only files that Lampwork wrote. It is made for the first of them, and is removed with this object."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path: Path | None = None

    def write(self, stem: str, tensors: Mapping[str, Tensor]) -> WeightFile:
        if self._path is None:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._path = Path(tempfile.mkdtemp(prefix="lampwork-offload-", dir=self.directory))
            self._remove = weakref.finalize(self, _remove, self._path, os.getpid())
        files.write(path := self._path / f"{stem}.safetensors", tensors)
        return WeightFile(path)

    def remove(self) -> None:
        if self._path is not None:
            self._remove()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class _Source(NamedTuple):
    file: WeightFile
    key: str


class _Checkpoint:
    """The user's files."""

    def __init__(self, directory: Path) -> None:
        self.holders: defaultdict[str, list[WeightFile]] = defaultdict(list)
        for file in map(WeightFile, sorted(directory.glob("*.safetensors"))):
            for key in file.places:
                self.holders[key].append(file)

    def source(self, key: str) -> _Source:
        file, *others = self.holders[key]
        if others:
            raise OffloadError(f"{key} is in both {file.path} and {others[0].path}; keep one checkpoint there")
        return _Source(file, key)


def open_missing_weights(model: nn.Module, folder: Folder) -> dict[Tensor, Pages]:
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
    sources = _find_sources(model, {alias for aliases in names.values() for alias in aliases}, folder)

    found, pages = {}, {}
    for tensor, aliases in names.items():
        if (name := next((alias for alias in aliases if alias in sources), None)) is None:
            if (computed := pretrained.compute_buffer(model, aliases[0])) is None:
                raise OffloadError(
                    f"{aliases[0]} is on the meta device, and no safetensors file in {folder.directory} has it"
                )
            found[tensor] = computed
            continue
        file, key = sources[name]
        if (mapped := file.tensor(key)).shape != tensor.shape:
            where = f"in {file.path}" if file.path.parent == folder.directory else "as converted from the checkpoint"
            raise OffloadError(f"{name} is {tuple(tensor.shape)} in the model, but {tuple(mapped.shape)} {where}")
        is_parameter = isinstance(tensor, nn.Parameter)
        found[tensor] = (
            nn.Parameter(mapped, tensor.requires_grad and mapped.is_floating_point()) if is_parameter else mapped
        )
        pages[found[tensor]] = Pages(file, key)
    for tensor, aliases in names.items():
        for owner, _, attribute in (alias.rpartition(".") for alias in aliases):
            setattr(model.get_submodule(owner), attribute, found[tensor])
    return pages


def _find_sources(model: nn.Module, wanted: Container[str], folder: Folder) -> dict[str, _Source]:
    """What has to be converted is written to `folder` as it is made, so only one conversion is ever in memory."""
    checkpoint = _Checkpoint(folder.directory)
    renamed, conversions = pretrained.match_keys(model, checkpoint.holders)
    sources = {name: checkpoint.source(key) for name, key in renamed.items() if name in wanted}
    for number, conversion in enumerate(one for one in conversions if one.name in wanted):
        taken = [checkpoint.source(key) for key in conversion.patterns]
        file = folder.write(f"converted-{number}", _convert(conversion, taken))
        sources |= {name: _Source(file, name) for name in file.places}
        for source in taken:
            Pages(*source).release()
    return sources


def _convert(conversion: pretrained.Conversion, taken: Sequence[_Source]) -> dict[str, Tensor]:
    tensors = {key: file.tensor(key) for file, key in taken}
    try:
        return conversion.run(tensors.__getitem__)
    except (RuntimeError, ValueError, LookupError) as error:
        others = f"{taken[0].key} and {len(taken) - 1} more"
        raise OffloadError(f"{conversion.name} cannot be made from {others}: {error}") from error


def write_weights(
    model: nn.Module, groups: Sequence[Group], folder: Folder, known: Container[Tensor]
) -> dict[Tensor, Pages]:
    """Writes the weights that are not `known` to be on disk. None is moved until all have been written."""
    names = {weight: name for name, weight in model.named_parameters()}
    written = []
    for number, group in enumerate(groups):
        if own := [weight for weight in group.weights if weight not in known and files.can_store(weight)]:
            held = {key: part for weight in own for key, part in parts(weight, names[weight]).items()}
            in_memory_order = {key: part.detach().permute(part.dim_order()) for key, part in held.items()}
            written.append((folder.write(f"group-{number}", in_memory_order), own))
    return {weight: _move_to_file(weight, names[weight], file) for file, own in written for weight in own}


def _move_to_file(weight: Tensor, name: str, file: WeightFile) -> Pages:
    keys = list(parts(weight, name))
    stored = map(file.tensor, keys)

    def mapped(part: Tensor) -> Tensor:
        return next(stored).permute(sorted(range(part.ndim), key=part.dim_order().__getitem__))

    set_data(weight, map_parts(mapped, _on_the_cpu(get_data(weight))))
    return Pages(file, *keys)


def _on_the_cpu(values: Tensor) -> Tensor:
    """A wrapper has to move itself, since only it knows where it notes its device."""
    return values.to("cpu") if is_wrapper(values) else values
