"""The option `dynamic_sources`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from lampwork.frontend.dynamo.source_names import Source, step_to

_SUBSCRIPT = r"""\[(?:'[^']*'|"[^"]*"|[^\]'"\\])*\]"""
_ENTRY = re.compile(rf"(?:\\.|{_SUBSCRIPT}|\{{[\d,]*\}}|[^,])+")
_DIM = re.compile(r"(.+):\s*(-?\d+)")
_PATH = re.compile(rf"[^\W\d]\w*(?:\.[\w-]+|{_SUBSCRIPT})*")
_ITEMS = re.compile(rf"(?:{_SUBSCRIPT})*")
_STEP = re.compile(rf"""\.([\w-]+)|\[['"]([^'"]*)['"]\]|{_SUBSCRIPT}""")


class _Pattern(NamedTuple):
    text: str
    path: str | None
    """The parsed source, if the text names one as the user's code does."""
    expression: re.Pattern[str] | None
    dim: int | None

    def matches(self, source: Source, path: str) -> bool:
        if self.text in source:
            return True
        if self.path is not None:
            return path.startswith(self.path) and bool(_ITEMS.fullmatch(path, len(self.path)))
        expression = self.expression
        return bool(expression and (expression.match(source.torch_name) or expression.fullmatch(source.name)))


class AskedSources:
    """Raises `ValueError` for an entry that is neither a source nor a regular expression."""

    def __init__(self, option: str, exact: Iterable[str] = ()) -> None:
        self._patterns = _parse(option)
        self._exact = set(map(_comparable, exact))
        self._answers: dict[Source, list[int | None]] = {}

    def __call__(self, source: Source) -> list[int | None]:
        """Which of its dimensions are named. None stands for all."""
        if not (self._patterns or self._exact):
            return []
        if source not in self._answers:
            path = _comparable(source.name)
            dims = [pattern.dim for pattern in self._patterns if pattern.matches(source, path)]
            self._answers[source] = [None] if path in self._exact else dims
        return self._answers[source]


@functools.lru_cache(maxsize=16)
def _parse(option: str) -> tuple[_Pattern, ...]:
    return tuple(_pattern(entry.strip()) for entry in _ENTRY.findall(option) if entry.strip())


def _pattern(entry: str) -> _Pattern:
    text, dim = (suffixed[1].strip(), int(suffixed[2])) if (suffixed := _DIM.fullmatch(entry)) else (entry, None)
    is_path = bool(_PATH.fullmatch(text))
    if is_path and not text.startswith(("L['", "G['")):
        return _Pattern(text, _comparable(text), None, dim)
    try:
        return _Pattern(text, None, None if is_path else re.compile(text), dim)
    except re.error as error:
        expected = "dynamic_sources must be sources or regular expressions"
        raise ValueError(f"{expected}, not {entry!r} ({error})") from None


def _comparable(path: str) -> str:
    """`blocks.0` is `blocks[0]`, and `heads['a']` is `heads.a`."""
    return _STEP.sub(lambda step: step_to(member) if (member := step[1] or step[2]) else step[0], path)
