"""Checks traced functions against plain calls of the model, before anything is compiled.

Whether a model takes its positions as we give them, keeps sequences apart, or goes on from a state, cannot be read
from its class. So two sequences go through the graphs in uneven parts, and their logits are compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lampwork.frontend.direct import Capture
from lampwork.generation.building.buffers import Buffers
from lampwork.generation.building.functions import Example
from lampwork.generation.building.subject import Subject, Unservable
from lampwork.generation.description import PAGE, Description, pages_for
from lampwork.generation.steps import Context, Part, Steps

_PARTS = (5, 1), (13, 3), (1, 1)
"""How many tokens of each sequence go into each step. The first sequence crosses the end of a page."""
_PARTS_OF_ONE_TOKEN = (1, 0), (1, 1), (1, 1)
_SOURCES = 9, PAGE + 2


@dataclass
class _InTorch:
    captured: Capture
    buffers: Mapping[str, Tensor]

    @property
    def input_names(self) -> list[str]:
        return list(self.captured.inputs)

    def call_flat(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.captured.run(list(map(torch.from_numpy, inputs)), self.buffers)

    def _on_integers(self) -> None:
        return None


class Trial:
    def __init__(self, subject: Subject) -> None:
        random, self._tolerance = np.random.default_rng(0), 2e-4 if subject.model.dtype.itemsize >= 4 else 6e-2
        known = subject.model.get_input_embeddings().weight.shape[0]
        known = min(known, getattr(subject.model.config.get_text_config(decoder=True), "vocab_size", known))

        def tokens(count: int) -> Any:
            return random.integers(known // 4, max(known // 2, 1), count)  # special tokens lie at the ends

        self._tokens = [tokens(min(sum(counts), subject.max_length)) for counts in zip(*_PARTS, strict=True)]
        self._sources: list[Any] = [None, None]
        if (source := subject.source) and source.kind == "waveform":
            self._sources = [random.normal(0, level, source.most).astype(np.float32) for level in (0.1, 0.001)]
        elif source:
            self._sources = [tokens(min(count, source.most)) for count in _SOURCES]
        self._logits, self._keys = [], []
        for ids, given in zip(self._tokens, self._sources, strict=True):
            encoded = None if given is None else subject.encode(torch.from_numpy(given))
            output = subject.call(torch.from_numpy(ids)[None], encoded)
            self._logits.append(output.logits[0].float())
            self._keys.append(0 if encoded is None else encoded.shape[1])
        self.example, self.vocabulary = Example(*subject.cache_in(output), encoded), output.logits.shape[-1]

    def require_agreement(self, description: Description, captures: Mapping[str, Capture], buffers: Buffers) -> None:
        numbers, contexts = itertools.count(), []
        for slot, (tokens, keys) in enumerate(zip(self._tokens, self._keys, strict=True)):
            pages, source_pages = (list(itertools.islice(numbers, pages_for(n)))[::-1] for n in (len(tokens), keys))
            contexts.append(Context(tokens.tolist(), 0, pages, 1 - slot, source_pages, keys))
        stand_ins = buffers.stand_ins(next(numbers))
        steps = Steps(description, {name: _InTorch(one, stand_ins) for name, one in captures.items()})
        for context, source in zip(contexts, self._sources, strict=True):
            if source is not None:
                steps.encode(context, source)
        longest = max(description.longest_step, 1)
        for counts in _PARTS if longest > 1 else _PARTS_OF_ONE_TOKEN:
            pairs = zip(contexts, counts, strict=True)
            parts = [Part(one, one.tokens[one.computed :][: min(count, longest)]) for one, count in pairs]
            for group in steps.calls([part for part in parts if part.tokens]):
                for (context, tokens, _), logits in zip(group, steps.run(group), strict=True):
                    context.computed += len(tokens)
                    self._compare(logits[0], self._logits[contexts.index(context)][context.computed - 1])

    def _compare(self, found: Tensor, expected: Tensor) -> None:
        is_finite = expected.isfinite()
        error = (found - expected)[is_finite].norm() / expected[is_finite].norm().clamp(min=1e-30)
        if not error <= self._tolerance:
            raise Unservable(f"its logits change by {error:.1e} of their size when a sequence is computed in parts")
