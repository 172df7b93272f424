"""What a caller may ask of one reply."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

MOST_STOPS, LONGEST_STOP = 64, 1024
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (numbers.Integral, 0, math.inf),
    "temperature": (numbers.Real, 0, 1e6),
    "top_k": (numbers.Integral, 0, math.inf),
    "top_p": (numbers.Real, 0, 1),
    "min_p": (numbers.Real, 0, 1),
    "repetition_penalty": (numbers.Real, 1e-6, 1e6),
    "presence_penalty": (numbers.Real, -2, 2),
    "frequency_penalty": (numbers.Real, -2, 2),
    "seed": (numbers.Integral, -math.inf, math.inf),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for what the model's generation config says. `docs/generation.md` describes each."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    schema: Mapping[str, Any] | None = None
    language: str | None = None
    speculate: bool = True

    @classmethod
    def checked(cls, given: Mapping[str, Any], config: Mapping[str, Any], vocabulary: int) -> Settings:
        if unknown := given.keys() - {one.name for one in fields(cls)}:
            raise TypeError(
                f"there is no setting {min(unknown)!r}; there are {', '.join(one.name for one in fields(cls))}"
            )
        chosen = {name: value for name, value in given.items() if value is not None}
        for name in chosen.keys() & _RANGES.keys():
            _require_within(name, chosen[name], *_RANGES[name])
        stop = [chosen["stop"]] if isinstance(chosen.get("stop"), str) else chosen.get("stop", ())
        is_list = isinstance(stop, list | tuple) and len(stop) <= MOST_STOPS
        if not (is_list and all(isinstance(one, str) and 0 < len(one) <= LONGEST_STOP for one in stop)):
            raise ValueError(f"stop must be at most {MOST_STOPS} strings, each of 1 to {LONGEST_STOP} characters")
        for name in ("logit_bias", "schema"):
            if not isinstance(chosen.get(name, {}), Mapping):
                raise ValueError(f"{name} must be a dict, not {reprlib.repr(chosen[name])}")
        for token, bias in chosen.get("logit_bias", {}).items():
            _require_within("a token of logit_bias", token, numbers.Integral, 0, vocabulary - 1)
            _require_within("a bias of logit_bias", bias, numbers.Real, -100, 100)
        defaults = {name: config[name] for name in _RANGES.keys() & config.keys()}
        defaults["temperature"] = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
        chosen["stop"] = tuple(stop)
        return cls(**defaults | chosen)


def _require_within(name: str, value: Any, kind: type, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        limits = (
            "" if least == -math.inf else f" of at least {least}" if most == math.inf else f" from {least} to {most}"
        )
        noun = "whole number" if kind is numbers.Integral else "number"
        raise ValueError(f"{name} must be a {noun}{limits}, not {reprlib.repr(value)}")
