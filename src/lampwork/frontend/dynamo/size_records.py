"""What is known of a source's sizes, in terms that need no Dynamo."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from lampwork.frontend.dynamo.source_names import Source, SourceNames


class Outside(NamedTuple):
    """A stride that is the stride of `dim` times its size. It says that a layout is dense, whatever the sizes."""

    dim: int


class Sizes(NamedTuple):
    """What all the values of one source have had in common. None is dynamic, or does not apply to such a value."""

    is_tensor: bool
    size: tuple[int | None, ...] | None = None
    layout: tuple[int | Outside | None, ...] | None = None
    scalar: int | float | None = None

    @property
    def stride(self) -> tuple[int | None, ...] | None:
        size, layout = self.size, self.layout
        if size is None or layout is None:
            return None

        def along(dim: int) -> int | None:
            if not isinstance(step := layout[dim], Outside):
                return step
            inner, length = along(step.dim), size[step.dim]
            return None if inner is None or length is None else inner * length

        return tuple(map(along, range(len(layout))))

    @property
    def is_dynamic(self) -> bool:
        return (self.size is None or None in self.size) if self.is_tensor else self.scalar is None

    def merged(self, other: Sizes) -> Sizes:
        if self == other:
            return self
        size, layout = _common(self.size, other.size), _common(self.layout, other.layout)
        return Sizes(self.is_tensor or other.is_tensor, size, layout)

    def __str__(self) -> str:
        if self.is_tensor:
            return f"size={_shown(self.size)} stride={_shown(self.stride)}"
        return f"scalar={_shown(self.scalar)}"


def combined(held: Mapping[str, Sizes], seen: Mapping[str, Sizes], *, replacing: bool = False) -> dict[str, Sizes]:
    result = {**held, **seen}
    if not replacing:
        result.update((name, held[name].merged(seen[name])) for name in held.keys() & seen.keys())
    return result


def _common(ours: tuple[Any, ...] | None, theirs: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return None
    return tuple(one if one == other else None for one, other in zip(ours, theirs, strict=True))


def _shown(value: tuple[int | None, ...] | float | None) -> str:
    return str(list(value) if isinstance(value, tuple) else value).replace("None", "?")


class Guidance(NamedTuple):
    """What one trace starts from."""

    names: SourceNames
    known: Mapping[str, Sizes]
    asked: Callable[[Source], Sequence[int | None]]
    """The dimensions of a source that are dynamic from the start. None among them stands for the whole source."""
    user_asked: bool
    """Whether the user has named any."""
    dynamic_parameters: bool
    expects_ones: bool = False
    """Whether sizes will often be 1 and often not, as the batch and the new tokens are in generation."""


class SizeKeeper(Protocol):
    """`frame` is the code of a piece, or None for a whole call."""

    def guidance(self, frame: types.CodeType | None) -> Guidance: ...
    def record(self, frame: types.CodeType | None, seen: Mapping[str, Sizes]) -> None: ...
