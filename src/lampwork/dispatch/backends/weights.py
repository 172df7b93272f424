"""Passes what is known of each weight from a captured graph to the passes, and what they made of it to `explain`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import example_of
from lampwork.ir.aten_calls import Expansion, Ref
from lampwork.ir.nodes import WeightFormat
from lampwork.schedule.weight_formats import NOT_A_LAYER, Choice
from lampwork.support.config import Options


def note_choices(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> None:
    """Call it before a graph is split, since the placeholders of a piece have neither sources nor real tensors."""
    if recipe := options.recipe:
        placeholders = graph.graph.find_nodes(op="placeholder")
        names = recipe.names_of(example_inputs) or map(examples.weight_name, placeholders)
        for node, name in zip(placeholders, names, strict=True):
            node.meta[examples.CHOICE] = recipe.choices.get(name)


def add_scalings(expansion: Expansion, choices: Mapping[int, Choice]) -> dict[Tensor, int]:
    """Makes each scaling a constant of the graph. Returns their positions."""
    positions = {}
    for scaling in dict.fromkeys(choice.scaling for choice in choices.values() if choice.scaling is not None):
        positions[scaling] = expansion.arguments + len(expansion.constants)
        storage = -1 - len(expansion.constants)  # tracing numbers its own from 0
        expansion.constants[Ref(storage, scaling.dtype, (len(scaling),), (1,), 0)] = scaling
    return positions


def describe_weights(
    placeholders: Sequence[fx.Node], formats: Mapping[int, WeightFormat]
) -> tuple[tuple[str, str | None, str], ...]:
    """The name and format of each matrix or filter, and why any stayed float."""
    described = []
    for position, node in enumerate(placeholders):
        if examples.is_weight(node) and isinstance(example := example_of(node), Tensor):
            if example.dtype.is_floating_point and example.dim() < 2:
                continue
            if found := formats.get(position, WeightFormat(None, NOT_A_LAYER) if example.is_floating_point() else None):
                described.append((examples.weight_name(node), *found))
    return tuple(described)
