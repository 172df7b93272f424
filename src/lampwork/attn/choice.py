"""Which backend takes a call."""

from __future__ import annotations

import difflib
import functools
from typing import Any

import torch

from lampwork.attn.backends import flash, native, natten, reference, sdpa
from lampwork.attn.backends.base import Backend, Feature, Needs, capability
from lampwork.compat.state import constant_to_dynamo

BACKENDS: dict[str, Backend] = {
    "native": native.BACKEND,
    "flash3": flash.FLASH3,
    "flash2": flash.FLASH2,
    "natten": natten.BACKEND,
    "sdpa": sdpa.BACKEND,
    "reference": reference.BACKEND,
}


def attention_backends() -> dict[str, str | None]:
    """For each backend, None if it can run in this process, or else why it cannot."""
    return {name: backend.obstacle() for name, backend in BACKENDS.items()}


@constant_to_dynamo
def verdict(wanted: str | None, *needs: Any) -> str:
    """The name of a backend, or else the text of an error. It takes a `Needs` spelled out, with features by name."""
    return _verdict(wanted, needs)


@functools.cache
def _verdict(wanted: str | None, parts: tuple[Any, ...]) -> str:
    needs = Needs(*parts[:5], tuple(Feature[name] for name in parts[5:]))  # type: ignore[call-arg]

    def objection(name: str) -> str | None:
        # In this order, so that no library is imported for a call that it could not take.
        return BACKENDS[name].support.objection(needs) or BACKENDS[name].obstacle()

    able = (name for name in _preferred(needs.device) if not objection(name))
    if wanted is None:
        return next(able)
    if wanted not in BACKENDS:
        nearest = difflib.get_close_matches(wanted, BACKENDS, n=1)
        hint = f"did you mean {nearest[0]!r}? " if nearest else ""
        return f"unknown attention backend {wanted!r}; {hint}the backends are {', '.join(BACKENDS)}"
    if reason := objection(wanted):
        return f"the attention backend {wanted!r} cannot take this call: {reason}. These can: {', '.join(able)}"
    return wanted


def forget_verdicts() -> None:
    _verdict.cache_clear()


def _preferred(device: torch.device) -> tuple[str, ...]:
    if device.type != "cuda":
        libraries: tuple[str, ...] = ("native",)
    elif capability(device) in (90, 100, 103):  # NATTEN has kernels made for these, and flash-attn 2 has not
        libraries = ("flash3", "natten", "flash2")
    else:
        libraries = ("flash2", "natten")
    return (*libraries, "sdpa", "reference")
