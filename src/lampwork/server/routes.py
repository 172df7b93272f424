"""OpenAI's routes, and one for health."""

from __future__ import annotations

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from lampwork.generation.generator import Generator
from lampwork.generation.request import Reply
from lampwork.generation.scheduler import Status
from lampwork.server import bodies
from lampwork.server.audio import read_waveform
from lampwork.server.gate import HEALTH, TRANSCRIPTIONS, Gate, error_response
from lampwork.server.replies import EventStream, Replies
from lampwork.support.errors import BusyError, LampworkError

_TOKENS_OF_A_COMPLETION = 16
"""OpenAI's default."""
_UNLIMITED = 2**31


class Embeds(Protocol):
    name: str

    def embed(self, texts: Sequence[str]) -> tuple[Any, int]: ...


def make_app(models: Sequence[Generator | Embeds], api_key: str | None, is_for_this_machine: bool) -> Starlette:
    server = _Server(models)
    routes = [
        Route(HEALTH, server.health),
        Route("/v1/models", server.models),
        Route("/v1/models/{name:path}", server.model),
        Route("/v1/chat/completions", server.chat, methods=["POST"]),
        Route("/v1/completions", server.complete, methods=["POST"]),
        Route("/v1/embeddings", server.embed, methods=["POST"]),
        Route(TRANSCRIPTIONS, server.transcribe, methods=["POST"]),
    ]
    handlers = dict.fromkeys((HTTPException, ValueError, LampworkError, ClientDisconnect, Exception), _refuse)
    return Starlette(
        routes=routes, middleware=[Middleware(Gate, api_key, is_for_this_machine)], exception_handlers=handlers
    )


async def _refuse(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return error_response(error.status_code, error.detail)
        case ValidationError():
            return error_response(400, bodies.describe(error))
        case ValueError() | ClientDisconnect():
            return error_response(400, str(error))
    return error_response(429 if isinstance(error, BusyError) else 500, str(error))


def _takes_speech(model: Any) -> bool:
    return isinstance(model, Generator) and getattr(model.description.source, "kind", None) == "waveform"


def _takes_text(model: Any) -> bool:
    return isinstance(model, Generator) and not _takes_speech(model)


def _usage(replies: Iterable[Reply], choices: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    replies = list(replies)
    prompt, new = sum(one.prompt_tokens for one in replies[::choices]), sum(len(one.tokens) for one in replies)
    details = {"cached_tokens": sum(one.cached_tokens for one in replies[::choices])}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": details,
    }


class _Server:
    def __init__(self, models: Sequence[Any]) -> None:
        self._models, self._started = {model.name: model for model in models}, int(time.time())
        if len(self._models) < len(models):
            raise ValueError("two of the models have the same name")

    def _choose(self, name: str | None, suits: Callable[[Any], bool], task: str) -> Any:
        """Where only one model could answer, its name may be anything that is not another's."""
        fitting = {key: model for key, model in self._models.items() if suits(model)}
        if name in fitting:
            return fitting[name]
        if not fitting or name in self._models:
            raise HTTPException(400, f"{name if fitting else 'no model here'} {'cannot' if fitting else 'can'} {task}")
        if len(fitting) > 1:
            raise HTTPException(404, f"there is no model {name!r:.80}; there are {', '.join(fitting)}")
        return next(iter(fitting.values()))

    async def health(self, _: Request) -> Response:
        states = [model.status() for model in self._models.values() if isinstance(model, Generator)]
        totals = {name: sum(getattr(one, name) for one in states) for name in Status._fields}
        return JSONResponse({"status": "ok", **totals})

    def _describe(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "lampwork"}

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._describe, self._models))})

    async def model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._models:
            raise HTTPException(404, f"there is no model {name!r:.80}; there are {', '.join(self._models)}")
        return JSONResponse(self._describe(name))

    # ---- text

    async def chat(self, request: Request) -> Response:
        body = bodies.Chat.model_validate_json(await request.body())
        messages = [one | {"role": "system"} if one.get("role") == "developer" else one for one in body.messages]

        def content(text: str) -> dict[str, Any]:
            return {"delta" if body.stream else "message": {"role": "assistant", "content": text}}

        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        most = body.max_completion_tokens or body.max_tokens or _UNLIMITED
        return await self._generate(
            request, body, [messages], most, {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind}, content
        )

    async def complete(self, request: Request) -> Response:
        body = bodies.Completion.model_validate_json(await request.body())
        heading, most = (
            {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"},
            body.max_tokens or _TOKENS_OF_A_COMPLETION,
        )
        return await self._generate(request, body, body.prompts(), most, heading, lambda text: {"text": text})

    async def _generate(
        self,
        request: Request,
        body: bodies.Generation,
        prompts: list[Any],
        most: int,
        heading: dict[str, Any],
        content: Callable[[str], dict[str, Any]],
    ) -> Response:
        model, count = self._choose(body.model, _takes_text, "generate from text"), body.n or 1
        if len(prompts) * count > bodies.MOST_CHOICES:
            raise ValueError(f"a request may have {bodies.MOST_CHOICES} choices in all")
        seeds = [None if body.seed is None else body.seed + n for n in range(count)]
        replies, heading = (
            Replies(request.receive, bool(body.stream)),
            heading | {"created": int(time.time()), "model": model.name},
        )
        asked = [(prompt, body.settings(most) | {"seed": seed}) for prompt in prompts for seed in seeds]
        await asyncio.to_thread(replies.start, model, asked)

        def choice(number: int, text: str, reason: str | None) -> dict[str, Any]:
            return {"index": number, **content(text), "logprobs": None, "finish_reason": reason}

        async def chunks() -> AsyncIterator[dict[str, Any]]:
            begun = set()
            async for number, event in replies:
                one = choice(number, event, None) if isinstance(event, str) else choice(number, "", event.finish_reason)
                if number in begun and "delta" in one:  # a client joins the deltas, roles and all
                    del one["delta"]["role"]
                begun.add(number)
                yield heading | {"choices": [one]}
            if body.stream_options and body.stream_options.include_usage:
                yield heading | {
                    "choices": [],
                    "usage": _usage((one for _, one in sorted(replies.finished.items())), count),
                }

        if body.stream:
            return EventStream(replies, chunks())
        finished = await replies.whole()
        choices = [choice(number, one.text, one.finish_reason) for number, one in enumerate(finished)]
        return JSONResponse(heading | {"choices": choices, "usage": _usage(finished, count)})

    # ---- embeddings and speech

    async def embed(self, request: Request) -> Response:
        body = bodies.Embedding.model_validate_json(await request.body())
        model = self._choose(body.model, lambda one: not isinstance(one, Generator), "make embeddings")
        vectors, tokens = await asyncio.to_thread(
            model.embed, [body.input] if isinstance(body.input, str) else body.input
        )
        if body.dimensions:
            if body.dimensions > vectors.shape[1]:
                raise ValueError(f"dimensions may be at most {vectors.shape[1]}")
            vectors = (vectors := vectors[:, : body.dimensions]) / np.linalg.norm(vectors, axis=1, keepdims=True)
        is_packed = body.encoding_format == "base64"
        written = (
            base64.b64encode(one.astype("<f4").tobytes()).decode() if is_packed else one.tolist() for one in vectors
        )
        data = [{"object": "embedding", "index": number, "embedding": one} for number, one in enumerate(written)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": model.name, "usage": usage})

    async def transcribe(self, request: Request) -> Response:
        async with request.form(max_files=1, max_fields=32) as form:
            body = bodies.Transcription.model_validate(
                {name: value for name, value in form.items() if name != "file" and value}
            )
            model = self._choose(body.model, _takes_speech, "transcribe")
            if not isinstance(upload := form.get("file"), UploadFile):
                raise ValueError("the form has no file")
            waveform = await asyncio.to_thread(read_waveform, upload.file, model.description.source.sampling_rate)
        replies = Replies(request.receive, body.stream)
        settings = {"max_new_tokens": _UNLIMITED, "language": body.language, "temperature": body.temperature}
        await asyncio.to_thread(replies.start, model, [(waveform, settings)])

        def transcript(reply: Reply) -> dict[str, Any]:
            given, new = reply.prompt_tokens, len(reply.tokens)
            usage = {"type": "tokens", "input_tokens": given, "output_tokens": new, "total_tokens": given + new}
            return {"text": reply.text.strip(), "usage": usage}

        async def events() -> AsyncIterator[dict[str, Any]]:
            async for _, event in replies:
                is_piece = isinstance(event, str)
                rest = {"delta": event} if isinstance(event, str) else transcript(event)
                yield {"type": f"transcript.text.{'delta' if is_piece else 'done'}", **rest}

        if body.stream:
            return EventStream(replies, events())
        whole = transcript((await replies.whole())[0])
        return JSONResponse(whole) if body.response_format == "json" else PlainTextResponse(whole["text"] + "\n")
