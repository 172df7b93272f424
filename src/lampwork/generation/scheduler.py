"""Batches the requests of any number of threads. One thread of its own runs the steps, and ends when it is idle."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from lampwork.generation.description import Description
from lampwork.generation.memory import Memory
from lampwork.generation.request import Request
from lampwork.generation.steps import Part, Steps
from lampwork.support.errors import BusyError

DEFAULT_QUEUE = 256
_PROMPT_TOKENS_BESIDE_REPLIES = 128
"""What a step takes of prompts while any reply is waiting for it."""
_MOST_THAT_GUESS = 3
"""In a larger batch a step is no longer bound by reading the weights, so wrong guesses would cost too much."""
_IDLE_SECONDS = 2.0


class Status(NamedTuple):
    running: int
    waiting: int
    pages_in_use: int
    pages_kept: int
    """For later prompts. They give way when they are needed."""
    pages: int


class Scheduler:
    def __init__(self, description: Description, steps: Steps, memory: Memory) -> None:
        self._description, self._steps, self._memory = description, steps, memory
        self.max_queue = DEFAULT_QUEUE
        self._running: list[Request] = []
        """The oldest comes first."""
        self._waiting = deque[Request]()
        self._changed = threading.Condition()
        """Guards the two lists and the memory. It is not held while the model runs."""
        self._thread: threading.Thread | None = None

    def status(self) -> Status:
        with self._changed:
            pages = self._memory.pages_in_use, self._memory.pages_kept, self._description.pages
            return Status(len(self._running), len(self._waiting), *pages)

    def submit(self, request: Request) -> None:
        if request.finish_reason:
            request.finish()
            return
        with self._changed:
            if self._waiting or not self._admit(request):
                if sum(not one.is_cancelled for one in self._waiting) >= self.max_queue:
                    raise BusyError(f"the cache is full, and {self.max_queue} requests are waiting already")
                self._waiting.append(request)
            if self._thread is None or not self._thread.is_alive():  # a fork leaves it behind
                self._thread = threading.Thread(target=self._work, name="lampwork-generator", daemon=True)
                self._thread.start()
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._running or self._waiting, _IDLE_SECONDS):
                    self._thread = None
                    return
                self._turn_over()
                unencoded = next((one for one in self._running if not one.is_encoded), None)
                planned = self._plan()
            if unencoded:
                self._attempt(unencoded, self._steps.encode, unencoded.context, unencoded.source)
                unencoded.is_encoded = True
            owners = {part.context: request for request, part in planned.items()}
            for parts in self._steps.calls(list(planned.values())):
                self._run([(owners[part.context], part) for part in parts])

    # ---- with the lock

    def _admit(self, request: Request) -> bool:
        # A page is left for each running sequence, or the newcomer might have to give way at once.
        has_place = len(self._running) < self._description.max_sequences
        if not (has_place and self._memory.admit(request.context, spare=len(self._running))):
            return False
        if request.cached_tokens is None:
            request.cached_tokens = request.context.computed
        request.is_encoded = request.source is None
        self._running.append(request)
        return True

    def _retire(self, request: Request, is_sound: bool = True) -> None:
        self._running.remove(request)
        if is_sound:
            self._memory.keep(request.context)
        self._memory.release(request.context)

    def _turn_over(self) -> None:
        """Ends the requests that were cancelled, and starts those that there is room for."""
        for request in [one for one in (*self._running, *self._waiting) if one.is_cancelled]:
            self._retire(request) if request in self._running else self._waiting.remove(request)
            self._attempt(request, request.finish)
        while self._waiting and self._admit(self._waiting[0]):
            self._waiting.popleft()

    def _plan(self) -> dict[Request, Part]:
        """Each reply gets its next token. The prompts share what is left of a step, and a short one takes less."""
        ready = [one for one in self._running if one.is_encoded]
        replies, longest = [one for one in ready if one.pending == 1], max(self._description.longest_step, 1)
        planned, left = dict[Request, Part](), longest
        for request in replies:
            part = request.next_part(max(longest // len(ready), 1), may_guess=len(ready) <= _MOST_THAT_GUESS)
            if request in self._running and self._make_room(request, part):
                planned[request], left = part, left - len(part.tokens)
        prompts = sorted(
            (one for one in ready if one not in replies and one in self._running), key=lambda one: one.pending
        )
        left = min(left, _PROMPT_TOKENS_BESIDE_REPLIES) if replies else left
        for number, request in enumerate(prompts):
            share = max(left // (len(prompts) - number), 1)
            if self._description.states and (rest := request.prompt_length - 1 - request.context.computed) > 0:
                share = min(
                    share, rest
                )  # its state is kept before the prompt's last token, for the same prompt to find
            planned[request] = request.next_part(share, may_guess=False)
            left -= len(planned[request].tokens)
        return planned

    def _make_room(self, request: Request, part: Part) -> bool:
        """The youngest sequences go back to the queue, and are computed again later. Their replies do not change."""
        while not self._memory.grow(part.context, part.context.computed + len(part.tokens)):
            self._retire(youngest := self._running[-1])
            self._waiting.appendleft(youngest)
            if youngest is request:
                return False
        return True

    # ---- without it

    def _run(self, batch: list[tuple[Request, Part]]) -> None:
        try:
            logits = self._steps.run([part for _, part in batch])
        except Exception as error:
            # Pages can be written again, so each may try alone. A recurrent state may have moved on already.
            for request, part in batch:
                self._run([(request, part)]) if len(batch) > 1 and not self._description.states else self._fail(
                    request, error
                )
            return
        for (request, part), rows in zip(batch, logits, strict=True):
            self._attempt(request, self._advance, request, part, rows)

    def _advance(self, request: Request, part: Part, logits: Any) -> None:
        context, before = request.context, request.context.computed
        request.advance(part, logits)
        if request.finish_reason:
            with self._changed:
                self._retire(request)
                if request.has_more_sources:
                    request.begin()
                    self._waiting.appendleft(request)
                    return
            request.finish()
        elif before < request.prompt_length - bool(self._description.states) <= context.computed:
            with self._changed:
                self._memory.keep(context)

    def _attempt(self, request: Request, action: Callable[..., None], *arguments: Any) -> None:
        """Whatever goes wrong ends this request, and no other."""
        try:
            action(*arguments)
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        with self._changed:
            if request in self._running:
                self._retire(request, is_sound=False)
        with contextlib.suppress(Exception):  # its listener may be what failed
            request.fail(error)
