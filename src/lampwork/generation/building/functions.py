"""The functions of a generator, as Python around the model's own forward.

`step` takes the next tokens of some sequences, laid end to end in a batch of one. A recurrent model's takes one
sequence, and its `decode` takes a token of each of several, in a row each. `encode` stores the keys of a source.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from lampwork.frontend.direct import Capture, Input, Varying, capture
from lampwork.generation.building.attention import PagedAttention, by_token
from lampwork.generation.building.buffers import Buffers
from lampwork.generation.building.caches import TracedCache, Update, states_of
from lampwork.generation.building.subject import Subject, Unservable, unchanged
from lampwork.generation.description import pages_for
from lampwork.lowering.pages import STORE_PAGES

LONGEST_STEP = 512


class Method(NamedTuple):
    """One way of serving a model."""

    is_paged: bool
    """With our attention. Otherwise the model's own gets a copy of one sequence's keys, which suits any attention."""
    gives_positions: bool = False
    """Otherwise the model works them out from the cache's length."""


class Example(NamedTuple):
    """What a plain call of the model left."""

    cache: Any
    source_cache: Any
    encoded: Tensor | None


@dataclass
class Functions:
    subject: Subject
    method: Method
    example: Example
    buffers: Buffers
    names: Mapping[int, str]

    @functools.cached_property
    def recurs(self) -> bool:
        return any(states_of(self.example.cache))

    @functools.cached_property
    def sizes(self) -> dict[str, Varying]:
        """The usual sizes all differ, so that torch takes none of them for another."""
        length, source = self.subject.max_length, self.subject.source
        keys = source.keys or source.most if source else 1
        return {
            "tokens": Varying(7, 1, LONGEST_STEP),
            "sequences": Varying(3, 1, LONGEST_STEP),
            "wanted": Varying(2, 1, LONGEST_STEP),
            "pages": Varying(11, 1, pages_for(length)),
            "earlier": Varying(min(23, max(length - 7, 2)), 0, length - 1),
            "source": Varying(min(19, keys), 1, keys),
            "source_pages": Varying(5, 1, pages_for(keys)),
        }

    def step(self) -> Capture:
        return self._capture(
            self._inputs("tokens", 1 if self.recurs else "sequences") | {"wanted": Input(("wanted",))}, False
        )

    def decode(self, batches: bool) -> Capture:
        return self._capture(self._inputs(*["sequences" if batches else 1] * 2), True)

    def encode(self) -> Capture:
        source = self.subject.source
        assert source is not None
        given = Input((source.most,), torch.float32) if source.keys else Input(("source",))
        with unchanged(self.subject.model):
            inputs = {"source": given, "source_places": Input((source.keys or "source",))}
            return capture(self._encode, inputs, self.sizes, self.names)

    def _inputs(self, tokens: int | str, sequences: int | str) -> dict[str, Input]:
        shapes: dict[str, tuple[int | str, ...]] = {"tokens": (tokens,), "places": (tokens,)}
        if self.method.is_paged:
            shapes |= {
                "positions": (tokens,),
                "ends": (sequences,),
                "lengths": (sequences,),
                "table": (sequences, "pages"),
            }
        else:
            shapes["earlier"] = ("earlier",)
        if self.recurs:
            shapes["slots"] = (sequences,)
        if (source := self.subject.source) and self.method.is_paged:
            shapes |= {"source_lengths": (sequences,), "source_table": (sequences, "source_pages")}
        elif source:
            shapes["source_places"] = (source.keys or "source",)
        return {name: Input(shape) for name, shape in shapes.items()}

    def _capture(self, inputs: dict[str, Input], in_rows: bool) -> Capture:
        with unchanged(self.subject.model):
            return capture(lambda **given: self._step(given, in_rows), inputs, self.sizes, self.names)

    # ---- what is traced

    def _step(self, inputs: dict[str, Tensor], in_rows: bool) -> list[Tensor]:
        def shaped(x: Tensor) -> Tensor:
            return x[:, None] if in_rows else x[None]

        attention = PagedAttention(self.subject, self.buffers, inputs) if self.method.is_paged else None
        if attention:
            # Each token gets a length of its own, so that a model which adds that to `arange` finds its position.
            positions = inputs["positions"]
            past: Tensor | int = shaped(positions) if in_rows else positions - torch.arange(positions.shape[0])
            own = TracedCache(self.example.cache, lambda key, value, _: (key, value), past, 0)
        else:
            past = inputs["earlier"].shape[0]
            own = TracedCache(self.example.cache, self._copying(inputs), past, past)
        cache, encoded = own, self.example.encoded
        if encoded is not None:
            keys = 2 if attention else inputs["source_places"].shape[0]
            encoded = torch.zeros(1, keys, encoded.shape[2], dtype=encoded.dtype)  # only its shape is used
            cache = self._with_source(own, self._recalling(inputs, attention))

        for name, holder, key in states_of(own):
            holder[key] = self.buffers.state(name, holder[key]).index_select(0, inputs["slots"])
        was_narrowed = self._narrow_the_head(inputs.get("wanted"))
        with attention.installed() if attention else contextlib.nullcontext():
            given = shaped(inputs["positions"]) if self.method.gives_positions else None
            logits = self.subject.call(shaped(inputs["tokens"]), encoded, cache, given).logits.flatten(0, 1)
        if attention and attention.calls < own.updates + len(attention.sources):
            raise Unservable("its attention does not go through transformers' interface")
        for name, holder, key in states_of(own):
            self.buffers.state(name, holder[key]).index_copy_(0, inputs["slots"], holder[key])
        logits = logits if was_narrowed or in_rows else logits.index_select(0, inputs["wanted"])
        return [logits.float().contiguous()]

    def _narrow_the_head(self, wanted: Tensor | None) -> list[bool]:
        """Has the last layer take only the tokens whose logits are wanted. The result says later whether it did."""
        calls: list[bool] = []

        def narrow(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            assert wanted is not None
            calls.append(True)
            return arguments[0].index_select(-2, wanted), *arguments[1:]

        if wanted is not None and (head := self.subject.model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(narrow)
        return calls

    def _rows(self, name: str, layer: int, like: Tensor) -> Tensor:
        return self.buffers.rows(f"{name} {layer}", like).flatten(0, 1)

    def _copying(self, inputs: dict[str, Tensor]) -> Update:
        places = torch.cat([inputs["earlier"], inputs["places"]])

        def extend(name: str, layer: int, new: Tensor) -> Tensor:
            rows = self._rows(name, layer, by_token(new))
            rows.index_copy_(0, inputs["places"], by_token(new).type_as(rows))
            return _by_head(rows, places, new)

        return lambda key, value, layer: (extend("keys", layer, key), extend("values", layer, value))

    def _with_source(self, own: TracedCache, update: Update) -> Any:
        """The model projects its source in every call, and `update` decides what becomes of the result."""
        return EncoderDecoderCache(own, TracedCache(self.example.source_cache, update, 0, 0))

    def _recalling(self, inputs: dict[str, Tensor], attention: PagedAttention | None) -> Update:
        def recall(key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            if attention:
                attention.sources[id(key)] = (
                    key,
                    self.buffers.records(f"source {layer}", by_token(key), by_token(value)),
                )
                return key, value
            keys, values = (
                self._rows("source keys", layer, by_token(key)),
                self._rows("source values", layer, by_token(value)),
            )
            return _by_head(keys, inputs["source_places"], key), _by_head(values, inputs["source_places"], value)

        return recall

    def _encode(self, source: Tensor, source_places: Tensor) -> list[Tensor]:
        """Runs the decoder on one token, for the keys that it makes of the source. The rest is dead code."""

        def store(key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            new = by_token(key), by_token(value)
            if self.method.is_paged:
                STORE_PAGES(self.buffers.records(f"source {layer}", *new), *new, source_places)
            else:
                for name, one in zip(("source keys", "source values"), new, strict=True):
                    rows = self._rows(name, layer, one)
                    rows.index_copy_(0, source_places, one.type_as(rows))
            return key, value

        cache = self._with_source(TracedCache(self.example.cache, lambda key, value, _: (key, value), 0, 0), store)
        self.subject.call(torch.zeros(1, 1, dtype=torch.int64), self.subject.encode(source), cache)
        return []


def _by_head(rows: Tensor, places: Tensor, like: Tensor) -> Tensor:
    return rows.index_select(0, places).to(like.dtype).transpose(0, 1)[None]
