"""From a traced call to an entry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lampwork.dispatch.entries.entry_builder import EntryBuilder
from lampwork.dispatch.entries.guards import write_guards
from lampwork.dispatch.entries.recipe import write_recipe

if TYPE_CHECKING:
    from lampwork.dispatch.entries.entry import Entry
    from lampwork.frontend.dynamo.traces import Trace
    from lampwork.frontend.dynamo.whole_call import TracedCall


def write_entry(traced: TracedCall) -> Entry:
    """Raises `Inexpressible` if any part of the trace cannot be written as data."""
    builder = EntryBuilder(traced.call, traced.scope, traced.code)
    write_guards(builder, traced)
    return builder.finish(write_recipe(builder, traced))


def write_guards_alone(traced: Trace) -> Entry:
    """For a frame, whose result Dynamo's bytecode builds."""
    builder = EntryBuilder(traced.call, traced.scope, traced.code)
    write_guards(builder, traced)
    return builder.finish(builder.write("literal", (), None))
