"""What a traced model gets in place of transformers' cache."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor
from transformers import DynamicCache

from lampwork.generation.building.subject import Unservable

Update: TypeAlias = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
_STATES = ("conv_states", "recurrent_states")
_KINDS_OF_LAYER = ("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttention", "DummyLayer")


def require_plain(cache: Any) -> None:
    if type(cache) is not DynamicCache:
        raise Unservable(f"it keeps its past in a {type(cache).__name__}, and not in transformers' DynamicCache")
    for layer in cache.layers:
        if not type(layer).__name__.startswith(_KINDS_OF_LAYER):
            raise Unservable(f"its cache has a {type(layer).__name__}")


def states_of(cache: Any) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Each state of a recurrent layer: a name for it, and the dict and key under which it lies."""
    for number, layer in enumerate(cache.layers):
        for name in _STATES:
            held = vars(layer).get(name)
            holder, keys = (held, list(held)) if isinstance(held, dict) else (vars(layer), [name])
            for place, key in enumerate(keys):
                if isinstance(holder.get(key), Tensor):
                    yield f"{name} {number}.{place}", holder, key


def bytes_of_a_token(cache: Any) -> int:
    tensors = (vars(layer).get(name) for layer in cache.layers for name in ("keys", "values"))
    return sum(x.nbytes // x.shape[-2] for x in tensors if isinstance(x, Tensor) and x.numel())


class TracedCache(DynamicCache):  # type: ignore[misc]
    """It has the layers of one that the model has used, so their recurrent states count as begun."""

    def __init__(self, used: Any, update: Update, past: Any, keys_before: Any) -> None:
        """A model adds `past` to the numbers of its tokens. A mask has `keys_before` more keys than queries."""
        self.__dict__.update(vars(used))
        self.layers = list(map(copy.copy, used.layers))
        for attributes in (layer.__dict__ for layer in self.layers):
            for name, value in attributes.items():
                if name in ("keys", "values"):
                    attributes[name] = None
                elif isinstance(value, dict):
                    attributes[name] = dict(value)
                elif isinstance(value, Tensor) and name not in _STATES:  # a count, which the layer adds to in place
                    attributes[name] = value.clone()
        self._update, self._past, self._keys_before = update, past, keys_before
        self.updates = 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return self._update(key_states, value_states, layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._past

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self._keys_before

    def get_mask_sizes(self, query_length: Any, layer_idx: int) -> tuple[Any, int]:
        return self._keys_before + query_length, 0
