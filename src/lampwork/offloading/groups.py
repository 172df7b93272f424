"""Which weights come and go together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn


@dataclass(eq=False)
class Group:
    modules: list[nn.Module]
    weights: list[nn.Parameter]
    has_blocks: bool
    """Whether the weights of the modules' own submodules belong to it."""

    def present_weights(self) -> list[nn.Parameter]:
        """What its modules hold now, shared or not."""
        return list(dict.fromkeys(weight for one in self.modules for weight in one.parameters(self.has_blocks)))


def find_groups(model: nn.Module, level: str, blocks_per_group: int) -> list[Group]:
    """A weight that a module outside its group also has belongs to none, and stays where the model runs."""
    runs = [run for run in _runs_of_blocks(model) if run] if level == "block" else []
    if not runs:
        leaves = (module for module in model.modules() if any(True for _ in module.parameters(recurse=False)))
        members = [[leaf] for leaf in leaves]
        weights = [list(leaf.parameters(recurse=False)) for (leaf,) in members]
    else:
        members = [
            run[first : first + blocks_per_group] for run in runs for first in range(0, len(run), blocks_per_group)
        ]
        weights = [list(nn.ModuleList(blocks).parameters()) for blocks in members]

    holders = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    claims = Counter(weight for own in weights for weight in own)
    groups = []
    for modules, own in zip(members, weights, strict=True):
        inside = nn.ModuleList(modules).modules() if runs else modules
        held_inside = Counter(weight for module in inside for weight in module.parameters(recurse=False))
        if private := [weight for weight in own if claims[weight] == 1 and held_inside[weight] == holders[weight]]:
            groups.append(Group(modules, private, bool(runs)))
    return groups


def _runs_of_blocks(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The members of each outermost list, and of the lists that are its members."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    blocks = [child for child in module.children() if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict)]
    yield [block for block in blocks if any(True for _ in block.parameters())]
    for child in module.children():
        if child not in blocks:
            yield from _runs_of_blocks(child)
