"""A call as users list them for `warmup` and `calibration`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

Arguments: TypeAlias = tuple[Any, ...] | Mapping[str, Any]


def as_arguments(call: Arguments, number: int) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if not isinstance(call, tuple | list | Mapping):
        raise TypeError(
            f"call {number} must be a tuple of arguments or a dict of keywords, not a {type(call).__name__}"
        )
    return ((), call) if isinstance(call, Mapping) else (tuple(call), {})
