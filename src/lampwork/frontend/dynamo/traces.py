"""What a finished trace assumes, for the guards of an entry."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.trace_rules import is_callable_allowed

from lampwork.frontend.dynamo.fixes.hooks import state_of
from lampwork.frontend.dynamo.fixes.reads import Reads
from lampwork.frontend.dynamo.guard_reader import GuardReader
from lampwork.frontend.dynamo.missing_guards import guarded_values
from lampwork.frontend.dynamo.records import Assumption, Call, Path, is_fixed
from lampwork.support.pytorch.differences import inlined_torch_function
from lampwork.support.pytorch.literals import Inexpressible


class Trace:
    def __init__(self, output: OutputGraph, call: Call, scope: dict[str, Any], local: Callable[[str], Path]) -> None:
        """`local` gives the path from `call` to a variable of the traced frame."""
        self._output, self.call, self.scope = output, call, scope
        self._reader = GuardReader(output, local)
        self.code: list[types.CodeType] = list(output.tracing_context.traced_code)
        """Every function that was traced, and that the guards must cover."""
        self.observations = state_of(output, Reads).observations

    def assumptions(self) -> list[Assumption]:
        output = self._output
        if inlined_torch_function(output) or output.shape_env.specializations or output.aotautograd_guards:
            raise Inexpressible("Dynamo wraps this graph in code of its own")
        with self._session():
            return list(self._reader.assumptions())

    def untraced(self) -> list[str]:
        """The user's functions that were run or put in the graph whole, so that nothing guards what they read."""
        with self._session():
            guarded = guarded_values(self._output, GuardBuilder.CLOSURE_MATCH, GuardBuilder.ID_MATCH)
        functions = [one for _, one in guarded if type(one) is types.FunctionType]
        whole = [one for one in functions if hasattr(one, "_dynamo_marked_constant") or is_callable_allowed(one)]
        return sorted({one.__qualname__ for one in whole if not is_fixed(one.__code__)})

    def _session(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
