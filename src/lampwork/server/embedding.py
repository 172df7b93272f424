"""An embedding model, with the pooling that sentence-transformers gives it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lampwork.dispatch.api import compile
from lampwork.support.errors import require_package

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
        self._model.max_seq_length += 1  # the library cuts a long text short in silence, and this makes it show
        self.embed(["a", "a b c", "a b"])  # so that no request has to wait for the compiler

    def embed(self, texts: Sequence[str]) -> tuple[Any, int]:
        """Returns a vector of length 1 for each text, and how many tokens they had."""
        too_long = ValueError(f"an input is longer than the limit of {self.max_length} tokens")
        if not all(texts):
            raise ValueError("an input is empty")
        if any(len(text) > self.max_length * _CHARACTERS_OF_A_TOKEN for text in texts):
            raise too_long
        with self._lock:
            lengths = [int(self._model.preprocess([text])["attention_mask"].sum()) for text in texts]
            if max(lengths) > self.max_length:
                raise too_long
            return self._model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False), sum(lengths)
