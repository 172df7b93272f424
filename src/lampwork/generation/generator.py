"""A generator as its users see it, whether it was just compiled or has been loaded."""

from __future__ import annotations

import functools
import os
import queue
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lampwork.generation.description import TOKENIZER, Description
from lampwork.generation.memory import Memory
from lampwork.generation.output import Output
from lampwork.generation.request import Event, Reply, Request
from lampwork.generation.scheduler import Scheduler, Status
from lampwork.generation.schemas import Schemas
from lampwork.generation.settings import Settings
from lampwork.generation.speech import windows_of
from lampwork.generation.steps import Steps
from lampwork.generation.text import Text
from lampwork.packaging import container
from lampwork.packaging.loaded import Session
from lampwork.packaging.opened import Opened

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray[Any, Any]
Retarget: TypeAlias = Callable[[Sequence[str] | None], tuple[dict[str, Any], dict[str, bytes]]]
"""Builds the libraries for some instruction sets. Returns what the manifest says of them, and the members."""


class Generator:
    """Any number of threads may call it at once, and their calls are batched."""

    def __init__(self, opened: Opened, threads: int | None, retarget: Retarget | None = None) -> None:
        self._opened, self._retarget = opened, retarget
        self.description = described = Description.read(opened.contents.manifest["generation"])
        self._session = session = Session(opened, threads)
        self._scheduler = Scheduler(described, Steps(described, session.functions), Memory(described, session._buffers))
        self._text = described.text and Text(opened.contents.members[TOKENIZER].decode(), described.text)

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def max_length(self) -> int:
        return self.description.max_length

    @property
    def can_chat(self) -> bool:
        return bool(self._text and self._text.has_template)

    @property
    def max_queue(self) -> int:
        """How many requests may wait for room in the cache. One more is a `BusyError`."""
        return self._scheduler.max_queue

    @max_queue.setter
    def max_queue(self, count: int) -> None:
        if type(count) is not int or count < 0:
            raise ValueError(f"max_queue must be a whole number, at least 0, not {count!r}")
        self._scheduler.max_queue = count

    def status(self) -> Status:
        return self._scheduler.status()

    def generate(self, prompt: Prompt, **settings: Any) -> Reply:
        """Returns the whole reply. `Settings` has the keywords, such as `max_new_tokens`, `temperature` and `schema`.

        prompt: a string, a list of chat messages, a list of token ids, or for a speech model a NumPy waveform.
        """
        last: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
        request = self.submit(prompt, lambda event: None if isinstance(event, str) else last.put(event), **settings)
        try:
            if isinstance(event := last.get(), Exception):
                raise event
        finally:
            request.cancel()  # as after Ctrl-C
        return event

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """As `generate`, but yields the text as it comes."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        return Stream(self.submit(prompt, events.put, **settings), events)

    def submit(self, prompt: Prompt, listener: Callable[[Event], None], **given: Any) -> Request:
        """Starts a reply, and returns what can `cancel` it.

        The generator's thread gives the listener each piece of text, and last the `Reply` or an exception. Every reply
        waits while a listener runs.
        """
        described = self.description
        settings = Settings.checked(given, described.config, described.vocabulary)
        if settings.stop or settings.schema is not None:
            self._require_text("stop strings and schemas")
        sources, start = self._read(prompt, settings.language)
        constraint = None if settings.schema is None else self._schemas.constraint(settings.schema)
        output = Output(self._text.decode, settings.stop) if self._text else None
        self._scheduler.submit(request := Request(described, settings, start, sources, output, constraint, listener))
        return request

    def export(self, path: str | os.PathLike[str], *, targets: Sequence[str] | None = None) -> str:
        """Writes one file that `load` opens with no torch, transformers or compiler. Returns the path.

        targets: the instruction sets to build for, by default all. One that was loaded keeps those that it has.
        """
        container.require_writable(destination := container.checked_path(path))
        manifest, members, weights, _ = self._opened.contents
        manifest = {key: value for key, value in manifest.items() if key != "checksum"}
        if self._retarget:
            described, libraries = self._retarget(targets)
            manifest |= described
            members = {
                name: one for name, one in members.items() if not name.startswith(("libraries/", "source/"))
            } | libraries
        elif targets is not None:
            raise ValueError("a generator that was loaded cannot be built for other targets")
        self._opened.require_unchanged()
        container.write(destination, manifest, members, [weights])
        return os.fspath(path)

    def __repr__(self) -> str:
        return f"Generator({self.name!r}, max_length={self.max_length})"

    # ---- prompts

    def _require_text(self, what: str) -> Text:
        if not self._text:
            raise ValueError(f"{what} need a tokenizer, and this generator has none")
        return self._text

    @functools.cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._require_text("schemas").source, self.description.vocabulary, self.description.end_tokens)

    def _read(self, prompt: Any, language: str | None) -> tuple[list[Any], Any]:
        """Returns what the encoder gets, if there is one, and what the decoder starts with."""
        source, start, languages = self.description.source, self.description.start, self.description.languages
        if language is not None:
            if not (isinstance(language, str) and language in languages):
                raise ValueError(f"the model has no language {language!r}; it has {', '.join(languages) or 'none'}")
            start = [[languages[language]] if len(choices) > 1 else choices for choices in start]
        if source is None:
            return [], self._tokens_of(prompt, self.max_length)
        if source.kind == "waveform":
            return windows_of(prompt, source.most), start
        return [np.array(self._tokens_of(prompt, source.most), np.int64)], start

    def _tokens_of(self, prompt: Any, most: int) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            prompt = self._require_text("strings").encode(prompt, most)
        elif not isinstance(prompt, list | tuple):
            raise TypeError(
                f"a prompt is a string, a list of messages or a list of token ids, not a {type(prompt).__name__}"
            )
        elif prompt and isinstance(prompt[0], Mapping):
            prompt = self._require_text("messages").encode_chat(prompt, most)
        if not 0 < len(prompt) <= most:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and must have from 1 to {most}")
        for token in prompt:
            if (
                isinstance(token, bool)
                or not isinstance(token, int | np.integer)
                or not 0 <= token < self.description.vocabulary
            ):
                raise ValueError(
                    f"a token id must be a whole number below {self.description.vocabulary}, not {token!r:.40}"
                )
        return list(map(int, prompt))


class Stream(Iterator[str]):
    """The pieces of a reply's text. Closing it, or letting go of it, cancels the reply."""

    def __init__(self, request: Request, events: queue.SimpleQueue[Event]) -> None:
        self._events, self._cancel = events, weakref.finalize(self, request.cancel)
        self.reply: Reply | None = None
        """The whole of it, once the text has ended."""

    def __next__(self) -> str:
        if not self._cancel.alive:
            raise StopIteration
        if isinstance(event := self._events.get(), str):
            return event
        self.close()
        if isinstance(event, Exception):
            raise event
        self.reply = event
        raise StopIteration

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
