"""`offload`, and `onload`, which undoes it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, get_device_module, nn

from lampwork.offloading import resting
from lampwork.offloading.files import Pages
from lampwork.offloading.groups import find_groups
from lampwork.offloading.paging import Arrival, Pager
from lampwork.support.errors import UnsupportedError
from lampwork.support.pytorch.subclasses import get_data, is_opaque, map_parts, parts, set_data

if TYPE_CHECKING:
    from lampwork.offloading.streaming import Streamer

_Model = TypeVar("_Model", bound=nn.Module)
_STATE = "_lampwork_offload"


@dataclass
class _State:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    pages: dict[Tensor, Pages] = field(default_factory=dict)
    folder: resting.Folder | None = None
    pager: Pager | None = None
    streamer: Streamer | None = None
    handles: list[Any] = field(default_factory=list)

    def __call__(self, *_: Any) -> None:
        """Runs as a hook on `state_dict`."""
        if self.streamer:
            self.streamer.settle()
        for file in {pages.file for pages in self.pages.values()}:
            file.require_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has its weights in memory. On the CPU, that leaves it nothing to do."""
        kept = {"device": self.device, "streamer": self.streamer, "handles": self.handles}
        return _State, (), kept if self.streamer else None


def offload(
    model: _Model,
    *,
    onload_device: torch.device | str = "cpu",
    offload_device: torch.device | str = "cpu",
    directory: str | os.PathLike[str] | None = None,
    level: str = "block",
    blocks_per_group: int = 1,
    prefetch: bool = True,
    non_blocking: bool = True,
) -> _Model:
    """Rests a model's weights elsewhere, and brings each group in just before it runs. It works in place.

    directory: rest them in files here, rather than on `offload_device`. Weights on the meta device are found in the
        safetensors files that are here already, which are only read.
    level: "block" groups the members of the outermost lists of modules, and "leaf" takes each module by itself.
    prefetch: bring the next group in while this one runs.
    """
    running, away = torch.device(onload_device), torch.device(offload_device)
    _check(model, running, away, directory, level, blocks_per_group)
    if running.type == "cuda" and running.index is None:
        running = torch.device("cuda", get_device_module(running).current_device())
    streams = running.type != "cpu" or (directory is None and away != running)
    if streams:
        _require_movable(model)
    state = _State(running)
    with torch.inference_mode(False), torch.no_grad():
        if directory is None:
            groups = find_groups(model, level, blocks_per_group)
        else:
            state.folder = resting.Folder(Path(directory).absolute())
            try:
                state.pages = resting.open_missing_weights(model, state.folder)
                groups = find_groups(model, level, blocks_per_group)
                state.pages |= resting.write_weights(model, groups, state.folder, known=state.pages)
            except BaseException:
                state.folder.remove()
                raise
        grouped = {weight for group in groups for weight in group.weights}
        staying = {*model.parameters(), *model.buffers()} - grouped
        for weight in grouped - state.pages.keys():  # first, to make room
            _move(weight, running if directory is not None and running.type == "cpu" else away)
        for tensor in staying:
            _move(tensor, running)

    if streams:
        from lampwork.offloading.streaming import Streamer  # it imports Dynamo, which a warm start does without

        state.streamer = Streamer(groups, staying, state.pages, running, prefetch, non_blocking)
        state.handles = state.streamer.install(model)
    elif directory is not None:
        paged = [[state.pages[weight] for weight in group.weights if weight in state.pages] for group in groups]
        state.pager = Pager(paged, {pages.file for pages in state.pages.values()}, prefetch)
        for number, group in enumerate(groups):
            hook = Arrival(state.pager.number, number)
            state.handles += [module.register_forward_pre_hook(hook, prepend=True) for module in group.modules]
        state.handles.append(model.register_forward_pre_hook(Arrival(state.pager.number), prepend=True))
    state.handles.append(model.register_state_dict_pre_hook(state))  # type: ignore[no-untyped-call]
    vars(model)[_STATE] = state
    return model


def onload(model: _Model) -> _Model:
    """Undoes `offload`: every weight comes back to where the model runs, and the files that it wrote are removed."""
    if not isinstance(state := getattr(model, _STATE, None), _State):
        raise ValueError(f"this {type(model).__name__} is not offloaded")
    state()
    with torch.inference_mode(False):
        for tensor in (*model.parameters(), *model.buffers()):
            _move(tensor, state.device)
            if tensor in state.pages and state.device.type == "cpu":
                set_data(tensor, map_parts(Tensor.clone, get_data(tensor)))
    for handle in state.handles:
        handle.remove()
    if state.folder:
        state.folder.remove()
    del vars(model)[_STATE]
    return model


def _move(tensor: Tensor, device: torch.device) -> None:
    values = get_data(tensor)
    if (moved := values.to(device)) is not values:
        set_data(tensor, moved)


def _require_movable(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(map(is_opaque, parts(tensor).values())):
            raise UnsupportedError(
                f"{name} is a {type(tensor).__name__}, whose inner tensors cannot be moved without __tensor_flatten__"
            )


def _check(model: Any, running: torch.device, away: torch.device, directory: Any, level: Any, count: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"offload takes a module, not {model!r}")
    if level not in ("block", "leaf"):
        raise ValueError(f'level must be "block" or "leaf", not {level!r}')
    if type(count) is not int or count < 1:
        raise ValueError(f"blocks_per_group must be a whole number, at least 1, not {count!r}")
    if any(getattr(module, _STATE, _State()).handles for module in model.modules()):
        raise ValueError(f"this {type(model).__name__} is offloaded already; call lampwork.onload first")
    for name, device in (("onload_device", running), ("offload_device", away)):
        if device.type == "meta" or not get_device_module(device).is_available():
            raise ValueError(f"{name} is {device}, where this process cannot keep weights")
    hollow = [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]
    if hollow and directory is None:
        raise ValueError(f"{hollow[0]} is on the meta device; give the `directory` of its safetensors files")
