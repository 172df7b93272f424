"""What a generator's package says about it, under the manifest's key `generation`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

PAGE = 16
"""The tokens of a page, as in `ir/pages.py`, which needs torch."""
STEP, DECODE, ENCODE = "step", "decode", "encode"
TOKENIZER, FOR_C = "generation/tokenizer.json", "generation/settings"
"""Members of the package."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Source:
    """What an encoder takes."""

    kind: Literal["tokens", "waveform"]
    most: int
    """Tokens or samples. A waveform is padded to this length."""
    keys: int | None = None
    """How many keys the decoder gets, unless that is one for each token."""
    sampling_rate: int | None = None


@dataclass(frozen=True)
class Description:
    name: str
    vocabulary: int
    max_length: int
    pages: int
    max_sequences: int
    pools: list[str]
    """The buffers that have a row for each page."""
    states: list[str]
    """Those that have a row for each slot. A sequence of a recurrent model has one slot."""
    slots: int
    longest_step: int
    """The most tokens that `step` takes. A recurrent model's takes at least two, or is absent."""
    batches: bool
    """Whether `decode`, or in a model without that `step`, takes several sequences at once."""
    source: Source | None
    start: list[list[int]]
    """For a model with an encoder, the choices for each of the tokens that come before a reply."""
    languages: dict[str, int]
    config: dict[str, Any]
    """Those settings of transformers' generation config that apply."""
    text: dict[str, Any] | None
    """The chat template and what goes with it, if there is a tokenizer."""

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Description:
        source: Any = stored["source"] and Source(**stored["source"])
        return cls(**stored | {"source": source})

    @property
    def end_tokens(self) -> list[int]:
        return list(self.config.get("eos_token_id", ()))
