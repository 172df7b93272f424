"""What is traced in place of some of transformers' functions, in a step of `generate`.

Those branch on lengths, such as how full a sliding window is, and each case would be a graph. These give the same
values by arithmetic.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

from lampwork.frontend.dynamo.fixes import ones
from lampwork.frontend.dynamo.fixes.hooks import object_of


def _dynamic_sizes(self: Any, query_length: int) -> tuple[int, int]:
    held = self.keys.shape[-2] if self.is_initialized else 0
    return held + query_length, self.cumulative_length - held


def _dynamic_update(
    self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    if not self.is_initialized:
        self.lazy_initialization(key_states, value_states)
    self.cumulative_length += key_states.shape[-2]
    keys, values = torch.cat([self.keys, key_states], -2), torch.cat([self.values, value_states], -2)
    kept = torch.sym_min(keys.shape[-2], self.sliding_window - 1)
    places = torch.arange(kept, device=keys.device) + (keys.shape[-2] - kept)
    self.keys, self.values = keys.index_select(-2, places), values.index_select(-2, places)
    return keys, values


def _static_sizes(self: Any, query_length: int) -> tuple[int, int]:
    held = torch.sym_min(self.cumulative_length_int, self.max_cache_len - 1)
    return torch.sym_max(held + query_length, self.max_cache_len), self.cumulative_length_int - held


def _static_update(
    self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    if not self.is_initialized:
        self.lazy_initialization(key_states, value_states)
    seen, new, width = self.cumulative_length_int, key_states.shape[-2], self.keys.shape[-2]
    self.cumulative_length_int += new
    if seen + new <= width:
        places = torch.arange(new, device=key_states.device) + seen
        self.cumulative_length.add_(new)
        return self.keys.index_copy_(2, places, key_states), self.values.index_copy_(2, places, value_states)
    held = torch.sym_min(seen, width - 1)
    places = torch.arange(held + new, device=key_states.device)
    places = torch.where(places < held, places + (torch.sym_min(seen, width) - held), places + (width - held))
    keys, values = (
        torch.cat(pair, -2).index_select(-2, places) for pair in ((self.keys, key_states), (self.values, value_states))
    )
    last = torch.arange(width, device=keys.device) + (held + new - width)
    self.keys.copy_(keys.index_select(-2, last))
    self.values.copy_(values.index_select(-2, last))
    return keys, values


def _never(*args: Any, **kwargs: Any) -> bool:
    """The answer to whether a causal mask may be left out."""
    return False


_SUBSTITUTES: dict[str, Any] = {
    "masking_utils._ignore_causal_mask_sdpa": _never,
    "cache_utils.DynamicSlidingWindowLayer.get_mask_sizes": _dynamic_sizes,
    "cache_utils.DynamicSlidingWindowLayer.update": _dynamic_update,
    "cache_utils.StaticSlidingWindowLayer.get_mask_sizes": _static_sizes,
    "cache_utils.StaticSlidingWindowLayer.update": _static_update,
}


def substitute_in_a_step(callee: Any, args: Sequence[Any]) -> Any:
    function = vars(callee).get("fn")
    if not ones.is_in_force.get() or type(function) is not types.FunctionType:
        return None
    substitute = _SUBSTITUTES.get(f"{function.__module__}.{function.__qualname__}".removeprefix("transformers."))
    return substitute if substitute in (None, _never) or _is_plain_window(args[0]) else None


def _is_plain_window(variable: Any) -> bool:
    """A layer can also be told to keep what has left its window."""
    layer = object_of(variable)
    if variable.source and hasattr(layer, "record_past"):
        install_guard(AttrSource(variable.source, "record_past").make_guard(GuardBuilder.CONSTANT_MATCH))
    return (
        bool(variable.source) and not getattr(layer, "record_past", False) and getattr(layer, "sliding_window", 2) > 1
    )
