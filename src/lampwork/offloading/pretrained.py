"""Reads a checkpoint as `from_pretrained` would, for a model of transformers.

That library saves under the names that a model was first published with. As it loads, it renames tensors, and merges,
splits or transposes some, as when it stacks a layer's experts. Its own rules and operations are used here.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Conversion:
    """Makes some tensors of the model from some of the checkpoint."""

    model: Any
    converter: Any
    name: str
    """The name of the first tensor that the conversion makes."""
    patterns: dict[str, str] = field(default_factory=dict)
    """For each key of the checkpoint that it takes, the converter's pattern that matched."""

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)  # it collects the tensors in itself
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, functools.partial(read, key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}


def _is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def match_keys(model: Any, keys: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
    """The key for each of the model's names whose tensor can be used as it is, and what makes the others."""
    if not _is_pretrained(model):
        return {key: key for key in keys}, []
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    own = model.state_dict(keep_vars=True)

    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:  # it was saved under the model's present names
            name, pattern = key, None
        if pattern is None:
            renamed.setdefault(name, key)
        else:
            conversions.setdefault(name, Conversion(model, by_pattern[pattern], name)).patterns[key] = pattern
    return renamed, list(conversions.values())


def compute_buffer(model: nn.Module, name: str) -> Tensor | None:
    """One that no checkpoint holds, such as rotary frequencies. None if transformers does not set its every value."""
    path, _, attribute = name.rpartition(".")
    owner, steps = model.get_submodule(path), path.split(".")
    around = (model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1))
    pretrained: Any = next(filter(_is_pretrained, around), None)
    if pretrained is None or attribute not in owner._non_persistent_buffers_set:
        return None

    def initialized(fill: int) -> Tensor:
        # On a copy whose weights are on the meta device, since those are initialized too.
        hollow = {id(weight): nn.Parameter(weight.to("meta"), False) for weight in owner.parameters()}
        scratch = copy.deepcopy(owner, hollow)
        for key, buffer in list(scratch.named_buffers(recurse=False)):
            setattr(scratch, key, torch.full_like(buffer, fill, device="cpu"))
        pretrained._init_weights(scratch)
        return scratch.get_buffer(attribute)

    first, second = initialized(0), initialized(1)
    return first if not first.is_meta and first.equal(second) else None
