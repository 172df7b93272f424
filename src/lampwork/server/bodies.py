"""The requests of OpenAI's routes. A parameter that would change the reply and is not supported is refused."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lampwork.generation.settings import Settings

MOST_CHOICES, MOST_INPUTS = 16, 2048
_Count = Annotated[int, Field(ge=1)]
_Temperature = Annotated[float, Field(ge=0, le=2)]


def describe(error: ValidationError) -> str:
    first = error.errors()[0]
    name = str(first["loc"][0])[:60] if first["loc"] else "the body"
    is_unsupported = first["type"] in ("extra_forbidden", "none_required")
    return f"{name} is not supported" if is_unsupported else f"{name}: {first['msg']}"


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    model: str | None = None
    user: Any = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class Generation(_Body):
    max_tokens: _Count | None = None
    temperature: _Temperature | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[int, float] | None = None
    response_format: _Format | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: Literal[False] | None = None

    def settings(self, max_new_tokens: int) -> dict[str, Any]:
        shared = type(self).model_fields.keys() & {one.name for one in dataclasses.fields(Settings)}
        passed_on = {name: getattr(self, name) for name in shared}
        return passed_on | {"max_new_tokens": max_new_tokens, "schema": self._schema()}

    def _schema(self) -> dict[str, Any] | None:
        if (form := self.response_format) is None or form.type == "text":
            return None
        if form.type == "json_schema" and form.json_schema is None:
            raise ValueError("response_format has no json_schema")
        return form.json_schema.definition if form.type == "json_schema" and form.json_schema else {"type": "object"}


class Chat(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: Annotated[list[None], Field(max_length=0)] | None = None
    tool_choice: Literal["none", "auto"] | None = None
    parallel_tool_calls: Any = None
    store: Any = None
    metadata: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None


class Completion(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class Embedding(_Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None


class Transcription(_Body):
    """The fields of a form, which are all strings."""

    model_config = ConfigDict(strict=False)

    language: str | None = None
    temperature: _Temperature | None = None
    response_format: Literal["json", "text"] = "json"
    stream: bool = False
