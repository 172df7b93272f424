"""One reply in the making: what it wants computed next, and what it makes of the logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from lampwork.generation.description import Description
from lampwork.generation.output import Output
from lampwork.generation.sampling import Sampler, likeliest
from lampwork.generation.schemas import Constraint
from lampwork.generation.settings import Settings
from lampwork.generation.speculation import Lookup
from lampwork.generation.steps import Context, Part

FinishReason: TypeAlias = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]
    """The new ones, with the one that ended the reply."""
    finish_reason: FinishReason
    cached_tokens: int
    """How many of the prompt's were not computed again."""
    prompt_tokens: int


Event: TypeAlias = str | Reply | Exception
"""A piece of text, or the last event."""


class Request:
    def __init__(
        self,
        description: Description,
        settings: Settings,
        start: Sequence[Any],
        sources: Sequence[Any],
        output: Output | None,
        constraint: Constraint | None,
        listener: Callable[[Event], None],
    ) -> None:
        """`start` is the prompt; or with sources, which are answered in turn, the choices for each first token."""
        self._description, self._settings, self._sampler = description, settings, Sampler(settings, description.config)
        self._start, self._sources, self._end_tokens = start, list(sources), set(description.end_tokens)
        self._output, self._constraint, self._listener = output, constraint, listener
        self._tokens, self._pieces = list[int](), list[str]()
        self.prompt_tokens = sum(map(self._keys_of, sources)) if sources else len(start)
        self.cached_tokens: int | None = None
        self.finish_reason: FinishReason | None = None
        self.is_cancelled = False
        self.begin()

    def cancel(self) -> None:
        """Any thread may call it. The request ends before the next step."""
        self.is_cancelled = True

    def _keys_of(self, source: Any) -> int:
        assert self._description.source is not None
        return self._description.source.keys or len(source)

    def begin(self) -> None:
        """Starts on the prompt, or on the next source."""
        self.source = self._sources.pop(0) if self._sources else None
        self.is_encoded = self.source is None
        if self.source is None:
            self.context, self._choices = Context(list(self._start)), list[Sequence[int]]()
        else:
            self.context, self._choices = Context([], source_keys=self._keys_of(self.source)), list(self._start)
            self._take_settled_tokens()
        self._lookup = Lookup() if self._settings.speculate and not self._description.states else None
        self.finish_reason = None if self._room > 0 else "length"

    def _take_settled_tokens(self) -> None:
        while self._choices and len(self._choices[0]) == 1:
            self.context.tokens += self._choices.pop(0)

    @property
    def prompt_length(self) -> int:
        return len(self._start)

    @property
    def has_more_sources(self) -> bool:
        has_stopped = self._output is not None and self._output.has_stopped
        return bool(self._sources) and not has_stopped and len(self._tokens) < self._settings.max_new_tokens

    @property
    def _room(self) -> int:
        """How many more tokens the reply may have."""
        return min(
            self._settings.max_new_tokens - len(self._tokens), self._description.max_length - len(self.context.tokens)
        )

    @property
    def pending(self) -> int:
        return len(self.context.tokens) - self.context.computed

    def next_part(self, most: int, may_guess: bool) -> Part:
        context = self.context
        tokens = context.tokens[context.computed : context.computed + most]
        if self._lookup and may_guess and self.pending == 1 and not self._choices:
            guesses = self._lookup.guess(context.tokens, min(most, self._room) - 1)
            return Part(context, tokens + guesses, 1 + len(guesses))
        return Part(context, tokens)

    def advance(self, part: Part, logits: Any) -> None:
        """A guess counts only if it is the token that would have been chosen anyway."""
        context, guesses = self.context, part.tokens[len(part.tokens) + 1 - part.wanted :]
        context.computed += len(part.tokens) - part.wanted
        for right, row in enumerate(logits):
            context.computed += 1
            if self.pending or self._choices:
                likeliest(row)  # pages that hold a NaN must not be kept
            if self.pending:
                return
            self._choose(row)
            if self.finish_reason or context.tokens[-1:] != guesses[right : right + 1]:
                break
        if guesses and self._lookup:
            self._lookup.learn(right, len(guesses))

    def _choose(self, logits: Any) -> None:
        tokens, constraint = self.context.tokens, self._constraint
        if self._choices:
            tokens.append(max(self._choices.pop(0), key=logits.__getitem__))
            self._take_settled_tokens()
            return
        allowed = constraint.allowed() if constraint else None
        tokens.append(token := self._sampler.choose(logits, tokens, self.prompt_length, self._room == 1, allowed))
        self._tokens.append(token)
        is_complete = token in self._end_tokens or (constraint is not None and constraint.add(token))
        if token not in self._end_tokens:
            self._say(self._output.add(token) if self._output else "")
        if is_complete or (self._output and self._output.has_stopped):
            self.finish_reason = "stop"
        elif self._room <= 0:
            self.finish_reason = "length"

    def _say(self, piece: str) -> None:
        if piece or not self._output:
            self._pieces.append(piece)
            self._listener(piece)

    def finish(self) -> None:
        reason = self.finish_reason or "cancelled"
        if self._output:
            self._say(self._output.finish())
        if reason == "stop" and self._sources and not (self._output and self._output.has_stopped):
            reason = "length"
        self._listener(Reply("".join(self._pieces), self._tokens, reason, self.cached_tokens or 0, self.prompt_tokens))

    def fail(self, error: Exception) -> None:
        self._listener(error)
