"""Between a shape profile and Dynamo's own records: what is known guides a trace, and what it sees is written down."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import pgo
from torch._dynamo.variables import builder

from lampwork.frontend.dynamo.size_records import Guidance, Outside, Sizes
from lampwork.support.pytorch.differences import dynamic_by_name
from lampwork.support.pytorch.patches import patched

_Entry = pgo.FrameStateSizeEntry


class GuidedTrace:
    def __init__(self, guidance: Guidance, *, generalises: bool) -> None:
        self.guidance, self._generalises = guidance, generalises
        self.source = functools.cache(guidance.names.source)
        self._entries: dict[str, _Entry] = {}
        self._tensors: set[str] = set()

    def seen(self) -> dict[str, Sizes]:
        """What the graph leaves open is dynamic here whether or not it has changed, as later calls will not tell."""
        return {
            name: _tensor_sizes(entry) if name in self._tensors else Sizes(False, scalar=_plain(entry.scalar))
            for name, entry in self._entries.items()
            if not isinstance(entry.scalar, float) or math.isfinite(entry.scalar)  # those are always constants
        }

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        update, is_torchs_choice = builder.process_automatic_dynamic, builder.is_dynamic_source
        choose_sizes, are_weights_static = builder._automatic_dynamic, not self.guidance.dynamic_parameters

        def observe(tx: Any, dynamo_name: str, value: _Entry, **keywords: Any) -> _Entry:
            return self._guide(dynamo_name, value, update(tx, dynamo_name, value, **keywords))

        def is_asked(dynamo_name: str, dim: int | None = None) -> bool:
            return self._is_asked(dynamo_name, dim) or dynamic_by_name(is_torchs_choice, dynamo_name, dim)

        def choose(tensor: torch.Tensor, tx: Any, source: Any, static: bool, *rest: Any, **keywords: Any) -> Any:
            choice = choose_sizes(tensor, tx, source, static, *rest, **keywords)
            if static and not is_asked(source.name):
                self._note_static(source.name, tensor)
            return choice

        with (
            patched(builder, process_automatic_dynamic=observe, is_dynamic_source=is_asked, _automatic_dynamic=choose),
            torch._dynamo.config.patch(
                force_parameter_static_shapes=are_weights_static,
                force_nn_module_property_static_shapes=are_weights_static,
            ),
        ):
            yield

    def _guide(self, dynamo_name: str, value: _Entry, entry: _Entry) -> _Entry:
        """`entry` is Dynamo's record, which has just taken in `value`."""
        if (source := self.source(dynamo_name)) is None:
            return entry
        if self._generalises and (known := self.guidance.known.get(source.name)):
            _Entry.__ior__(entry, entry_of(known))  # as Dynamo merges, since this is no observation
        if dims := self.guidance.asked(source):
            entry.scalar = pgo.auto_dynamic
            if self.guidance.expects_ones and isinstance(
                value.size, tuple
            ):  # a mask has another rank with another cache
                entry.size, entry.stride = value.size, value.stride
            if isinstance(sizes := entry.size, tuple):
                is_open = [None in dims or dim in dims or dim - len(sizes) in dims for dim in range(len(sizes))]
                entry.size = tuple(pgo.auto_dynamic if is_open[dim] else size for dim, size in enumerate(sizes))
        self._entries[source.name] = entry
        if isinstance(value.size, tuple):
            self._tensors.add(source.name)
        return entry

    def _is_asked(self, dynamo_name: str, dim: int | None) -> bool:
        if (source := self.source(dynamo_name)) is None or not (dims := self.guidance.asked(source)):
            return False
        return dim is None or None in dims or self._entries[source.name].is_size_dynamic(dim)

    def _note_static(self, dynamo_name: str, tensor: torch.Tensor) -> None:
        """Dynamo keeps no record of the weights that it holds static, so one is made and kept from it."""
        if source := self.source(dynamo_name):
            no_tracer: Any = None
            with patched(builder, process_automatic_dynamic=lambda tx, name, value: value):
                self._entries[source.name] = builder.record_automatic_dynamic(no_tracer, dynamo_name, tensor)
            self._tensors.add(source.name)


def entry_of(sizes: Sizes) -> _Entry:
    return _Entry(_dynamos(sizes.scalar), _dynamos(sizes.size), _dynamos(sizes.layout))


def _tensor_sizes(entry: _Entry) -> Sizes:
    size, layout = _plain(entry.size), _plain(entry.stride)
    if size is None and layout is not None:  # under `dynamic=True` only the strides tell the rank
        size = (None,) * len(layout)
    return Sizes(True, size, layout if layout is not None and len(layout) == len(size) else None)


def _dynamos(part: Any) -> Any:
    if isinstance(part, Outside):
        return pgo.InferStride(part.dim)
    if isinstance(part, tuple):
        return tuple(map(_dynamos, part))
    return pgo.auto_dynamic if part is None else part


def _plain(part: Any) -> Any:
    if isinstance(part, pgo.InferStride):
        return Outside(part.dim)
    if isinstance(part, tuple):
        return tuple(map(_plain, part))
    return part if isinstance(part, int | float) else None
