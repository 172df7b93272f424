"""The command's arguments, output and exit status. torch is imported only by a subcommand that runs."""

import dataclasses
import json
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from lampwork import config
from lampwork.codegen.targets import choose_target
from lampwork.errors import LampworkError

FAILED_CHECK = 1
BAD_INPUT = 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Lampwork compiles PyTorch models. Options come from the environment, as LAMPWORK_CPU_TARGET=avx2."""


@app.command()
def demo(as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False) -> None:
    """Compile a small built-in transformer, check it against eager, and time both."""
    try:
        target = choose_target(config.resolve().cpu_target)
    except ValueError as error:
        _refuse(error)

    try:
        with Console(stderr=True).status("Compiling and timing a small transformer", refresh_per_second=2):
            from lampwork.cli.demo import run_demo

            result = run_demo(target)
    except LampworkError as error:
        _refuse(error)

    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console().print(result)
    if not result.agrees:
        raise typer.Exit(FAILED_CHECK)


def _refuse(error: Exception) -> NoReturn:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), str(error)))
    raise typer.Exit(BAD_INPUT)
