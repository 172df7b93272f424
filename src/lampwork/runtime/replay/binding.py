"""Binds a program to one set of sizes and to memory of the caller's, so that a call works nothing out."""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lampwork.runtime import script
from lampwork.runtime.executable import Run
from lampwork.runtime.program import Program
from lampwork.support.pytorch import aten
from lampwork.support.trees import map_leaves


def measure(program: Program, arguments: Sequence[Any]) -> array[int] | None:
    """The slots for a call, with every size worked out and each cell's bytes; or None if that takes running it."""
    if program.script.has_sizes_from_data:
        return None
    slots = program.slots_for(arguments)
    if program.library:
        program.library.measure(slots.buffer_info()[0])
    return slots


def bind(program: Program, measured: array[int], memory: Mapping[int, UntypedStorage]) -> Run:
    """`memory` has every cell, and those of the program's tensors that do not outlive a call, each by its slot."""
    slots = measured[:]
    for slot, storage in memory.items():
        slots[slot] = storage.data_ptr()

    def sizes(shape: script.SlotSizes) -> tuple[int, ...]:
        return tuple(measured[size.number] if isinstance(size, script.Slot) else size for size in shape)

    tensors: dict[Any, Tensor] = {}
    allocations = []
    for action in program.script.actions:
        if isinstance(action, script.Allocate) and action.slot in memory:
            blank = torch.empty(0, dtype=action.dtype, device="cpu")
            tensors[script.SlotTensor(action.slot)] = blank.set_(
                memory[action.slot], 0, *map(sizes, (action.shape, action.strides))
            )
        elif isinstance(action, script.Allocate):
            allocations.append(dataclasses.replace(action, shape=sizes(action.shape), strides=sizes(action.strides)))

    def settle(leaf: Any) -> Any:
        match leaf:
            case script.Slot(number):
                return measured[number]
            case script.SlotTensor():
                return tensors.get(leaf, leaf)
            case script.TensorItem():
                return script.TensorItem(settle(leaf.base))
            case script.TensorView():
                layout = leaf.dtype, sizes(leaf.shape), sizes(leaf.strides), settle(leaf.offset)
                if leaf.base in tensors:
                    return aten.window(tensors[leaf.base], *layout, leaf.conjugate, leaf.negative)
                return script.TensorView(leaf.base, *layout, leaf.conjugate, leaf.negative)
        return leaf

    def remaining(actions: Sequence[script.Action]) -> tuple[script.Action, ...]:
        return tuple(
            dataclasses.replace(
                one, arguments=map_leaves(settle, one.arguments), keywords=map_leaves(settle, one.keywords)
            )
            if isinstance(one, script.TorchCall)
            else one
            for one in actions
            if isinstance(one, script.TorchCall) or (isinstance(one, script.Release) and one.slot not in memory)
        )

    settled = dataclasses.replace(
        program.script,
        prologue=(*allocations, *remaining(program.script.prologue)),
        requests=tuple(map(remaining, program.script.requests)),
        outputs=map_leaves(settle, program.script.outputs),
    )
    return Program(settled, program.library, slots, program.constants).in_place()
