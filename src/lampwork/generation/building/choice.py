"""Finds the quickest way of serving a model that gives the model's own logits."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from lampwork.frontend.aten.fake_run import first_line
from lampwork.frontend.direct import Capture, Varying
from lampwork.generation.building.functions import Functions, Method
from lampwork.generation.building.subject import Unservable, refusal
from lampwork.generation.building.trial import Trial
from lampwork.generation.description import DECODE, ENCODE, STEP, Description
from lampwork.support.phases import phase

_log = logging.getLogger("lampwork.generation")
_Result = TypeVar("_Result")


class Choice(NamedTuple):
    functions: Functions
    captures: dict[str, Capture]
    description: Description


def choose(make: Callable[[Method], Functions], trial: Trial, description: Description) -> Choice:
    subject = make(Method(False)).subject
    methods = [*[Method(True, gives_positions=True)] * subject.takes_positions, Method(True), Method(False)]
    try:
        return _first_that_works({str(one): lambda one=one: _serve(make(one), trial, description) for one in methods})
    except Exception as error:
        reason = str(error) if isinstance(error, Unservable) else f"it cannot be traced: {first_line(error)}"
        raise refusal(subject.model, reason) from error


def _first_that_works(attempts: Mapping[str, Callable[[], _Result]]) -> _Result:
    """A model that is called in a way that it does not expect may raise anything."""
    *earlier, last = attempts.items()
    for name, attempt in earlier:
        try:
            return attempt()
        except Exception as error:
            _log.debug("%s does not serve this model: %s", name, first_line(error), exc_info=error)
    return last[1]()


def _serve(functions: Functions, trial: Trial, description: Description) -> Choice:
    def checked(captures: dict[str, Capture], batches: bool) -> Choice:
        buffers, longest = functions.buffers, longest_step(functions, captures)
        found = dataclasses.replace(
            description, pools=list(buffers.pools), states=buffers.states, longest_step=longest, batches=batches
        )
        with phase("checking"):
            trial.require_agreement(found, captures, buffers)
        return Choice(functions, captures, found)

    is_paged, encoding = functions.method.is_paged, {ENCODE: functions.encode} if functions.subject.source else {}
    if not functions.recurs:
        return checked({STEP: functions.step()} | {name: trace() for name, trace in encoding.items()}, is_paged)
    # Some recurrent layers take several tokens only from an empty state. Their prompts go through `decode`.
    decoding = checked(
        {DECODE: functions.decode(is_paged)} | {name: trace() for name, trace in encoding.items()}, is_paged
    )
    return _first_that_works(
        {STEP: lambda: checked(decoding.captures | {STEP: functions.step()}, is_paged), DECODE: lambda: decoding}
    )


def longest_step(functions: Functions, captures: Mapping[str, Capture]) -> int:
    """A graph holds only at the sizes where its Python goes the same way. Of those sizes we can limit just this one."""
    sizes, length = functions.sizes, functions.subject.max_length
    longest, least = sizes["tokens"].most, 1 + functions.recurs
    longest = longest if functions.method.is_paged and not functions.recurs else min(longest, length)
    samples = {name: _samples(size) for name, size in sizes.items()} | {"tokens": range(least, longest + 1)}
    for one in captures.values():
        for found, condition in one.exceptions(samples):
            if found.get("tokens", 0) + found.get("earlier", 0) > length and "earlier" in found:
                continue
            if found.get("tokens", 0) <= sizes["tokens"].usual + 1:
                raise Unservable(f"its code takes another path unless {condition}")
            longest = min(longest, found["tokens"] - 1)
    return longest if STEP in captures else 0


def _samples(size: Varying) -> list[int]:
    usual, least, most = size
    return sorted({min(max(one, least), most) for one in (least, 1, 2, usual, most - 1, most)})
