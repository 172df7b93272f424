"""`warmup`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lampwork.dispatch.entries.interpreter import extension
from lampwork.support.calls import Arguments, as_arguments


def warmup(compiled: Callable[..., Any], calls: Iterable[Arguments]) -> None:
    """Makes each call, so that later ones like it neither compile nor record. Progress is shown on a terminal.

    A call is a tuple of arguments or a dict of keywords. Use the grad mode that later calls will have.
    """
    if not callable(compiled):
        raise TypeError(f"warmup takes something to call, not {compiled!r}")
    checked = [as_arguments(call, number) for number, call in enumerate(calls)]
    console = Console(stderr=True)
    columns = TextColumn("Warming up"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        for args, kwargs in progress.track(checked):
            compiled(*args, **kwargs)
        extension.wait()
