"""Carries a generator's replies to a client, and cancels them when the client leaves."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from lampwork.generation.generator import Generator
from lampwork.generation.request import Event, Reply, Request
from lampwork.server.gate import error_body


class Replies:
    """Those of one HTTP request, by their numbers."""

    def __init__(self, receive: Receive, streams: bool) -> None:
        self._receive, self._streams, self._loop = receive, streams, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._requests: list[Request] = []
        self.finished: dict[int, Reply] = {}

    def start(self, generator: Generator, asked: Sequence[tuple[Any, dict[str, Any]]]) -> None:
        """It tokenizes, so call it in a thread."""
        try:
            for number, (prompt, settings) in enumerate(asked):
                self._requests.append(generator.submit(prompt, functools.partial(self._hear, number), **settings))
        except BaseException:
            self.cancel()
            raise

    def _hear(self, number: int, event: Event) -> None:
        if self._streams or not isinstance(event, str):
            self._loop.call_soon_threadsafe(self._events.put_nowait, (number, event))

    def cancel(self) -> None:
        for request in self._requests:
            request.cancel()

    async def __aiter__(self) -> AsyncIterator[tuple[int, str | Reply]]:
        while len(self.finished) < len(self._requests):
            number, event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Reply):
                self.finished[number] = event
            yield number, event

    async def __aenter__(self) -> Replies:
        self._watcher = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watcher.cancel()
        self.cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.cancel()  # now, since the reader may be waiting to send
        self._events.put_nowait((0, ClientDisconnect()))

    async def whole(self) -> list[Reply]:
        async with self:
            async for _ in self:
                pass
        return [reply for _, reply in sorted(self.finished.items())]


class EventStream(StreamingResponse):
    """Server-sent events. Once they have begun, a failure can only be one more event."""

    def __init__(self, replies: Replies, events: AsyncIterator[dict[str, Any]]) -> None:
        super().__init__(self._lines(events), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        self._replies = replies

    async def _lines(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except ClientDisconnect:
            return
        except Exception as error:
            yield f"data: {json.dumps(error_body(500, str(error)))}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._replies:
            await self.stream_response(send)
