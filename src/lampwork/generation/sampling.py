"""Chooses the next token from its logits. Rules apply in the order that transformers applies them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from lampwork.generation.settings import Settings
from lampwork.support.errors import GenerationError

_RULES = (
    *("no_repeat_ngram_size", "min_length", "min_new_tokens", "suppress_tokens", "begin_suppress_tokens"),
    *("bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"),
)
CONFIG_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id", *_RULES)
"""What is heeded of a generation config."""


def likeliest(logits: Any) -> int:
    """NumPy takes a NaN to be the largest, so one pass also finds whether anything is wrong."""
    if not math.isfinite(logits[best := int(logits.argmax())]):
        raise GenerationError("the model's logits are NaN or infinite")
    return best


class Sampler:
    """It draws one random number for each token, so a seed gives the same reply in any batch."""

    def __init__(self, settings: Settings, config: Mapping[str, Any]) -> None:
        self._settings, self._config = settings, config
        self._random = np.random.default_rng(None if settings.seed is None else int(settings.seed) % 2**64)
        penalties = (settings.repetition_penalty or 1) != 1, settings.presence_penalty, settings.frequency_penalty
        self._is_plain = not (
            any(penalties) or settings.logit_bias or any(config.get(name) is not None for name in _RULES)
        )

    def choose(self, logits: Any, tokens: list[int], start: int, is_last: bool, allowed: Any = None) -> int:
        """The reply begins at `tokens[start]`. `allowed` is a schema's mask. It overwrites the logits."""
        if self._is_plain and allowed is None:
            best = likeliest(logits)
            return self._draw(logits, logits[best]) if self._settings.temperature else best
        likeliest(logits)  # before a rule could hide a NaN
        self._penalise(logits, tokens, start)
        if allowed is not None:  # the schema knows better than the config when a reply may end
            logits[~allowed] = -np.inf
        elif (forced := self._forced(tokens, is_last)) is not None:
            return forced
        elif banned := self._banned(tokens, start):
            logits[banned] = -np.inf
        best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise GenerationError("no token is allowed to come next")
        return self._draw(logits, logits[best]) if self._settings.temperature else best

    def _penalise(self, logits: Any, tokens: list[int], start: int) -> None:
        settings = self._settings
        if (penalty := settings.repetition_penalty or 1) != 1:
            seen = logits[places := np.array(tokens)]
            logits[places] = np.where(seen < 0, seen * penalty, seen / penalty)
        if (settings.presence_penalty or settings.frequency_penalty) and (counts := Counter(tokens[start:])):
            by_count = np.array(list(counts.values())) * (settings.frequency_penalty or 0)
            logits[list(counts)] -= by_count + (settings.presence_penalty or 0)
        if settings.logit_bias:
            logits[list(settings.logit_bias)] += list(settings.logit_bias.values())

    def _forced(self, tokens: list[int], is_last: bool) -> int | None:
        forced: int | None = self._config.get("forced_eos_token_id", [None])[0] if is_last else None
        return self._config.get("forced_bos_token_id") if forced is None and len(tokens) == 1 else forced

    def _banned(self, tokens: list[int], start: int) -> list[int]:
        config, banned = self._config, list(self._config.get("suppress_tokens", ()))
        if len(tokens) == start:
            banned += config.get("begin_suppress_tokens", ())
        if len(tokens) < (
            start + config["min_new_tokens"] if "min_new_tokens" in config else config.get("min_length", 0)
        ):
            banned += config.get("eos_token_id", ())
        banned += (
            word[-1]
            for word in config.get("bad_words_ids", ())
            if len(word) == 1 or tokens[1 - len(word) :] == word[:-1]
        )
        if size := config.get("no_repeat_ngram_size"):
            latest = tokens[len(tokens) + 1 - size :]
            banned += (
                tokens[n + size - 1] for n in range(len(tokens) + 1 - size) if tokens[n : n + size - 1] == latest
            )
        return banned

    def _draw(self, logits: Any, largest: float) -> int:
        settings, candidates = self._settings, np.arange(len(logits))
        if settings.top_k and settings.top_k < len(logits):
            candidates = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
            logits = logits[candidates]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - largest) / np.float32(max(settings.temperature or 0, 1e-30)))
        least = settings.min_p or 0
        if settings.top_p is not None and settings.top_p < 1:
            least = max(least, _least_of_nucleus(weights, settings.top_p))
        if least:
            candidates, weights = candidates[kept := weights >= least], weights[kept]
        totals = np.cumsum(weights, dtype=np.float64)
        return int(candidates[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])


def _least_of_nucleus(weights: Any, share: float) -> float:
    """The least weight among the fewest that make up a share of the total."""
    total = weights.sum(dtype=np.float64)
    # All of the smaller ones together are less than the rest of the total, so there is no need to sort them.
    ordered = np.sort(weights[weights >= min((1 - share) * total / len(weights), 1)])[::-1]
    return float(ordered[min(np.searchsorted(np.cumsum(ordered, dtype=np.float64), share * total), len(ordered) - 1)])
