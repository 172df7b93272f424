"""`warmup`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lampwork.dispatch.entries.interpreter import extension


def warmup(compiled: Callable[..., Any], calls: Iterable[tuple[Any, ...] | Mapping[str, Any]]) -> None:
    """Makes each call, so that later ones like it neither compile nor record. Progress is shown on a terminal.

    A call is a tuple of arguments or a dict of keywords. Use the grad mode that later calls will have.
    """
    if not callable(compiled):
        raise TypeError(f"warmup takes something to call, not {compiled!r}")
    calls = list(calls)
    for number, call in enumerate(calls):
        if not isinstance(call, tuple | list | Mapping):
            raise TypeError(
                f"call {number} must be a tuple of arguments or a dict of keywords, not a {type(call).__name__}"
            )
    console = Console(stderr=True)
    columns = TextColumn("Warming up"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        for call in progress.track(calls):
            _ = compiled(**call) if isinstance(call, Mapping) else compiled(*call)
        extension.wait()
