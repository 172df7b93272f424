"""Keeps streams and events out of graphs, so that a trace is the same with and without an accelerator.

Beside any accelerator Dynamo would pass the current stream to each graph through a global table, which no stored entry
can express. A program of ours runs wholly on the current stream, so code that names a stream or event breaks the graph.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from torch._dynamo.exc import Unsupported
from torch._dynamo.variables.streams import EventVariable, StreamVariable, SymbolicStreamState

from lampwork.support.pytorch.patches import patched


@contextlib.contextmanager
def without_streams() -> Iterator[None]:
    with (
        patched(SymbolicStreamState, __init__=_start_with_no_stream, cur_stream=_break_graph),
        patched(StreamVariable, __init__=_break_graph),
        patched(EventVariable, __init__=_break_graph),
    ):
        yield


def _start_with_no_stream(state: SymbolicStreamState) -> None:
    state.cur_stream_stack = collections.deque()


def _break_graph(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("Code that uses a stream or an event runs in Python")
