"""From a traced call to an entry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lampwork.capture.draft import Draft
from lampwork.capture.guards import write_guards
from lampwork.capture.recipe import write_recipe

if TYPE_CHECKING:
    from lampwork.capture.entry import Entry
    from lampwork.compat.dynamo_call import TracedCall


def write_entry(traced: TracedCall) -> Entry:
    """Raises `Inexpressible` if any part of the trace cannot be written as data."""
    draft = Draft(traced.call, traced.scope, traced.code)
    write_guards(draft, traced)
    return draft.finish(write_recipe(draft, traced))
