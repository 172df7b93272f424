"""What every subcommand shows: progress and errors on stderr, and its outcome on stdout, as text or as JSON."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from lampwork.support import progress

FAILED_CHECK, BAD_INPUT = 1, 2

Announce = Callable[[str], None]
"""Says what is being done now."""
Row = tuple[str, str | Text]


class BadInput(Exception):
    """The user's input is at fault. The message is one sentence that names the cause."""


@dataclass(frozen=True)
class Outcome:
    data: Mapping[str, Any]
    rows: Sequence[Row] = ()
    text: str = ""
    """Shown below the rows."""
    passed: bool = True


def verdict(is_good: bool, word: str, rest: str = "") -> Text:
    return Text.assemble((word, "green" if is_good else "bold red"), rest)


def in_bytes(count: int) -> str:
    unit = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**unit:.1f} {' kMGT'[unit]}B" if unit else f"{count} bytes"


def cause_of(error: BaseException) -> str:
    """The first sentence of somebody else's exception."""
    first = re.split(r"(?<=[a-z)'`\"])\.\s|\n", str(error).strip())[0].rstrip(".")
    return f"{type(error).__name__}: {first}" if first else type(error).__name__


@contextlib.contextmanager
def refusing(what: str, besides: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns any exception from the user's code or data into `BadInput`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (BadInput, *besides)):
            raise
        raise BadInput(f"{what} ({cause_of(error)})") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences a library that logs or prints a fault at length before it raises it."""
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def working() -> Iterator[Announce]:
    """Whatever a model prints meanwhile goes to stderr, and leaves stdout to the outcome."""
    console = _console(stderr=True)

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, DeprecationWarning | FutureWarning):
            _print(console, Text.assemble(("warning: ", "yellow"), str(message)))

    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.showwarning = show_warning
        # It is drawn seldom, since calls are being timed.
        with console.status("Starting", refresh_per_second=2) as status, progress.hidden():
            yield lambda step: status.update(_harmless(console, Text(step)))


def show(outcome: Outcome, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(outcome.data, indent=2, default=str, allow_nan=False))
        return
    console, width = _console(), max((len(label) for label, _ in outcome.rows), default=0)
    for label, value in outcome.rows:
        _print(console, Text.assemble((label.ljust(width + 2), "dim"), value))
    if outcome.text:
        _print(console, Text("\n" * bool(outcome.rows) + outcome.text))


def write(text: str) -> None:
    """At once, and with no new line after it."""
    typer.echo(_harmless(_console(), Text(text)).plain, nl=False)


def complain(message: str, kind: str = "error") -> None:
    _print(_console(stderr=True), Text.assemble((f"{kind}: ", "bold red" if kind == "error" else "yellow"), message))


def refuse(message: str) -> NoReturn:
    complain(message)
    raise typer.Exit(BAD_INPUT)


def _console(stderr: bool = False) -> Console:
    return Console(file=sys.stderr if stderr else sys.stdout, soft_wrap=True)


def _print(console: Console, text: Text) -> None:
    console.print(_harmless(console, text))


def _harmless(console: Console, text: Text) -> Text:
    """Names come from files, and must neither drive the terminal nor fail to encode."""
    plain = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text.plain)
    text.plain = plain.encode(console.encoding, "replace").decode(console.encoding)
    return text
