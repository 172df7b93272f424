"""An embedding model, with the pooling that sentence-transformers gives it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lampwork.dispatch.api import compile
from lampwork.support.errors import require_package

_BATCH = 16
_CHARACTERS_OF_A_TOKEN = 100
"""A word piece that is longer counts as unknown."""


class Embedder:
    def __init__(self, name: str, **options: Any) -> None:
        self.name = Path(name).resolve().name if Path(name).is_dir() else name
        self._model = (
            require_package("sentence_transformers", "embed").SentenceTransformer(name, device="cpu").float().eval()
        )
        compile(self._model[0].auto_model, inplace=True, dynamic=True, **options)
        self.max_length, self._lock = int(self._model.max_seq_length), threading.Lock()
        self.embed(["a", "a b c", "a b"])  # so that no request has to wait for the compiler

    def embed(self, texts: Sequence[str]) -> tuple[Any, int]:
        """Returns a vector of length 1 for each text, and how many tokens they had."""
        for text in texts:
            if len(text.encode().split()) > self.max_length or len(text) > self.max_length * _CHARACTERS_OF_A_TOKEN:
                raise ValueError(f"an input is longer than the limit of {self.max_length} tokens")
        with self._lock, torch.no_grad():
            tokenizer = self._model.tokenizer
            rows = tokenizer(list(texts), split_special_tokens=True, verbose=False)["input_ids"]
            if not 0 < min(lengths := list(map(len, rows))) <= max(lengths) <= self.max_length:
                raise ValueError(
                    f"the inputs have {min(lengths)} to {max(lengths)} tokens, and may have 1 to {self.max_length}"
                )
            order = torch.tensor(lengths).argsort()  # so that a batch has little padding
            batches = (
                tokenizer.pad({"input_ids": [rows[n] for n in some]}, return_tensors="pt")
                for some in order.split(_BATCH)
            )
            vectors = torch.cat([self._model(dict(batch))["sentence_embedding"] for batch in batches])
        return torch.nn.functional.normalize(vectors[order.argsort()]).numpy(), sum(lengths)
