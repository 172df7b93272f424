"""Holds a reply to a JSON schema, with llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lampwork.support.errors import GenerationError, require_package

# With free white space, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Schemas:
    def __init__(self, tokenizer: str, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._library, self._vocabulary = require_package("llguidance", "generate"), vocabulary
        self._tokenizer = self._library.LLTokenizer(tokenizer, eos_token=list(end_tokens) or None)

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        try:
            grammar = self._library.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
            matcher = self._library.LLMatcher(self._tokenizer, grammar, log_level=0)
            fault = matcher.get_error()
        except (TypeError, ValueError, RecursionError) as error:
            fault = str(error)
        if fault:
            raise ValueError(f"the schema cannot be used: {fault.splitlines()[0][:300]}")
        return Constraint(matcher, self._vocabulary)


class Constraint:
    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def allowed(self) -> Any:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_no_error()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)

    def add(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        self._matcher.consume_token(token)
        self._require_no_error()
        return bool(self._matcher.is_stopped())

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(
                f"the schema could not be followed: {self._matcher.get_error().splitlines()[0][:300]}"
            )
