"""The parameters of what is compiled, and the `dynamic` argument that names them."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lampwork.frontend.dynamo.records import Call

Dynamic = bool | Mapping[str, tuple[int, ...]] | None


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...] = ()
    keywords: tuple[str, ...] | None = None
    """Every name that an argument can have, or None if any will do."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Signature:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # many built-in functions have none
            return cls()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        is_open = any(one.kind is one.VAR_KEYWORD for one in parameters)
        positional = tuple(one.name for one in named if one.kind is not one.KEYWORD_ONLY)
        return cls(positional, None if is_open else tuple(one.name for one in named))

    def parse_dynamic(self, dynamic: Any) -> Dynamic:
        if dynamic is None or isinstance(dynamic, bool):
            return dynamic
        if not isinstance(dynamic, Mapping):
            raise ValueError(f"dynamic must be None, True, False or a dict such as {{'x': 0}}, not {dynamic!r}")
        return {self._checked_name(name): _checked_dims(name, dims) for name, dims in dynamic.items()} or None

    def check_dims(self, dynamic: Dynamic, call: Call) -> None:
        """Raises unless the call's arguments have the dimensions that `dynamic` names."""
        if not isinstance(dynamic, Mapping):
            return
        arguments = dict(zip(self.positional, call.args, strict=False)) | call.kwargs
        for name, dims in dynamic.items():
            if isinstance(value := arguments.get(name), int | float | str):
                raise ValueError(f"dynamic names a dimension of {name!r}, which is {value!r} and not a tensor")
            for tensor in _tensors(value):
                if wrong := [dim for dim in dims if not -tensor.ndim <= dim < tensor.ndim]:
                    shape = tuple(tensor.shape)
                    raise ValueError(f"dynamic names dimension {wrong[0]} of {name!r}, whose shape is {shape}")

    def _checked_name(self, name: Any) -> str:
        if isinstance(name, str) and (self.keywords is None or name in self.keywords):
            return name
        known = self.keywords or self.positional
        nearest = difflib.get_close_matches(str(name), known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the arguments are {', '.join(known) or 'unnamed'}"
        raise ValueError(f"dynamic names {name!r}, which is not an argument; {hint}")


def _checked_dims(name: str, dims: Any) -> tuple[int, ...]:
    several = tuple(dims) if isinstance(dims, tuple | list | set | range) else (dims,)
    if not all(type(dim) is int for dim in several):
        raise ValueError(f"dynamic[{name!r}] must be a dimension or a tuple of them, not {dims!r}")
    return several


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
