"""Which backend takes a call."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator
from typing import Any

from lampwork.attn.backends import flash, native, natten, reference, sdpa, triton
from lampwork.attn.backends.base import AttentionBackend, Feature, Needs
from lampwork.support.pytorch.state import constant_to_dynamo

BACKENDS: dict[str, AttentionBackend] = {
    "native": native.BACKEND,
    "flash3": flash.FLASH3,
    "flash2": flash.FLASH2,
    "natten": natten.BACKEND,
    "triton": triton.BACKEND,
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

    def refusal(name: str) -> str | None:
        # In this order, so that no library is imported for a call that it could not take.
        return BACKENDS[name].support.refusal(needs) or BACKENDS[name].obstacle()

    able = (name for name in _preferred(needs) if not refusal(name))
    if wanted is None:
        return next(able)
    if wanted not in BACKENDS:
        nearest = difflib.get_close_matches(wanted, BACKENDS, n=1)
        hint = f"did you mean {nearest[0]!r}? " if nearest else ""
        return f"unknown attention backend {wanted!r}; {hint}the backends are {', '.join(BACKENDS)}"
    if reason := refusal(wanted):
        return f"the attention backend {wanted!r} cannot take this call: {reason}. These can: {', '.join(able)}"
    return wanted


def forget_verdicts() -> None:
    _verdict.cache_clear()


def _preferred(needs: Needs) -> Iterator[str]:
    """Yields the backends in order of preference, lazily, since NATTEN must be imported to find its rank.

    `triton` must be asked for by name, until it has been tested on a real GPU.
    """
    if needs.device.type == "cuda":
        yield "flash3"
        yield from ("natten", "flash2") if natten.has_tuned_kernel(needs) else ("flash2", "natten")
    else:
        yield "native"
    yield from ("sdpa", "reference")
