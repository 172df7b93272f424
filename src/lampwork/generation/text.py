"""From text and chat messages to tokens."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from lampwork.support.errors import require_package

ROLES = ("system", "developer", "user", "assistant", "tool")
_PRIVATE_USE = range(0xF0000, 0x110000)


def describe_tokenizer(tokenizer: Any) -> tuple[str, dict[str, Any]]:
    """The JSON of a tokenizer from transformers or `tokenizers`, and the rest of what `Text` needs."""
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(inner, "to_str"):
        raise TypeError(
            f"the tokenizer must be one that the library `tokenizers` runs, not a {type(tokenizer).__name__}"
        )
    template = getattr(tokenizer, "chat_template", None)
    return inner.to_str(), {
        "template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": dict(getattr(tokenizer, "special_tokens_map", {})),
        "longest_token": max(map(len, inner.get_vocab())),
    }


class Text:
    def __init__(self, source: str, described: Mapping[str, Any]) -> None:
        self.source, self._described = source, described
        self._tokenizer = self._open()

    def _open(self) -> Any:
        tokenizer = require_package("tokenizers", "generate").Tokenizer.from_str(self.source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @property
    def has_template(self) -> bool:
        return bool(self._described["template"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def encode(self, text: str, most: int) -> list[int]:
        """Control tokens count as such here, so that a caller can write out a template."""
        self._check(text, most)
        return list(self._tokenizer.encode(text).ids)

    def _check(self, text: str, most: int) -> None:
        if len(text) > most * self._described["longest_token"]:
            raise ValueError(f"the prompt has {len(text)} characters, which is more than the limit of {most} tokens")
        text.encode()  # it refuses half of a surrogate pair

    # ---- chat

    def encode_chat(self, messages: Sequence[Any], most: int) -> list[int]:
        """A control token that any text of a message is part of gets a mark before it, and is then encoded as text."""
        messages = list(map(_checked, messages))
        everything = json.dumps(messages, ensure_ascii=False, default=str)
        self._check("".join(message["content"] for message in messages), most)
        present = set(everything)
        if (mark := next((one for one in map(chr, _PRIVATE_USE) if one not in present), None)) is None:
            raise ValueError("the messages use every one of Unicode's private characters")
        rendered = self._render(_map_strings(functools.partial(self._marked, mark), messages))
        self._check(rendered, most)
        parts = re.split(f"(?<!{mark})({self._control_pattern})", rendered)
        if mark not in rendered:
            tokens = self._tokenizer.encode(rendered, add_special_tokens=False).ids
            # A normaliser can turn other characters into a control token.
            if [token for token in tokens if token in self._control_ids] == list(map(self._controls.get, parts[1::2])):
                return list(tokens)
        encoded = (
            [self._controls[one]] if n % 2 else self._as_text(one.replace(mark, "")) for n, one in enumerate(parts)
        )
        return list(itertools.chain.from_iterable(encoded))

    def _marked(self, mark: str, text: str) -> str:
        end = len(text.rstrip())  # the template may trim it, and what follows may complete a token
        tail = range(max(end - self._described["longest_token"], 0), end)
        starts = {match.start() for match in re.finditer(f"(?={self._control_pattern})", text)}
        starts.update(start for start in tail if text[start:end] in self._beginnings)
        return mark.join(text[start:stop] for start, stop in itertools.pairwise([0, *sorted(starts), len(text)]))

    def _as_text(self, text: str) -> list[int]:
        """Some vocabularies have their control tokens among the ordinary pieces too. Those are cut in two."""
        encoding, tokens = self._literal_tokenizer.encode(text, add_special_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token not in self._control_ids:
                tokens.append(token)
            elif end - start > 1:
                tokens += self._as_text(text[start : (start + end) // 2]) + self._as_text(
                    text[(start + end) // 2 : end]
                )
        return tokens

    @functools.cached_property
    def _literal_tokenizer(self) -> Any:
        tokenizer = self._open()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @functools.cached_property
    def _controls(self) -> dict[str, int]:
        return {one.content: token for token, one in self._tokenizer.get_added_tokens_decoder().items() if one.special}

    @functools.cached_property
    def _control_ids(self) -> set[int]:
        """Without the token for unknown text, unless that has another use."""
        named = self._described["special_tokens"]
        others = [text for name, text in named.items() if name != "unk_token"]
        return {token for text, token in self._controls.items() if text != named.get("unk_token") or text in others}

    @functools.cached_property
    def _control_pattern(self) -> str:
        return "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"

    @functools.cached_property
    def _beginnings(self) -> set[str]:
        return {text[:length] for text in self._controls for length in range(1, len(text))}

    def _render(self, messages: list[Any]) -> str:
        template = self._template
        try:
            return str(
                template.render(messages=messages, add_generation_prompt=True, **self._described["special_tokens"])
            )
        except Exception as error:
            raise ValueError(f"the chat template does not take these messages: {error}") from error

    @functools.cached_property
    def _template(self) -> Any:
        if not self.has_template:
            raise ValueError("the tokenizer has no chat template, so give the prompt as a string")
        require_package("jinja2", "generate")
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # These are the settings and helpers that templates for transformers are written for.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", self._described["template"])
        return sandbox.from_string(source)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _checked(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise ValueError(f"each message must be a dict whose role is one of {', '.join(ROLES)}")
    content = message.get("content")
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else 0  # type: ignore[arg-type]
    if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
        raise ValueError("a message's content must be a string, or a list of parts that are text")
    return {**message, "content": content or ""}


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(function, key): _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
