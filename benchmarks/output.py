"""What the benchmark commands share: choices, progress, the machine's description, and the files that they write."""

from __future__ import annotations

import contextlib
import json
import platform
import subprocess
from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lampwork import ToolchainError
from lampwork.support import config
from lampwork.support.cores import usable_cores
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from lampwork.targets.cpu.toolchain import find_compiler

RESULTS = Path(__file__).parents[1] / "build" / "benchmarks"
MISSING = "-"


def chosen(names: str, known: Collection[str], option: str) -> list[str]:
    """The names in a comma-separated list."""
    choices = list(dict.fromkeys(name.strip() for name in names.split(",")))
    for name in choices:
        if name not in known:
            raise typer.BadParameter(f"unknown name {name!r}; choose from {', '.join(known)}", param_hint=option)
    return choices


def progress_display() -> Progress:
    """Redrawn only when told to, so that no thread of ours runs while something is timed."""
    columns = TextColumn("{task.description:<36}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)


def describe_machine(cpu_target: str, threads: int) -> dict[str, Any]:
    try:
        target = choose_instruction_set(cpu_target)
        compiler = find_compiler(config.resolve())
    except (ValueError, ToolchainError) as error:
        raise typer.BadParameter(str(error)) from None
    banner = subprocess.run([*compiler.command, "--version"], capture_output=True, text=True, check=False).stdout
    return {
        "date": datetime.now(timezone.utc).date().isoformat(),
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "threads": threads,
        "instruction_set": target.name,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("lampwork", "torch", "transformers", "diffusers")},
            "cc": banner.partition("\n")[0].removeprefix("cc "),
        },
    }


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Padded, so that it reads well in a terminal too. Columns after the first `text_columns` align right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if index < text_columns else "-" * (width - 1) + ":" for index, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def heading(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    hardware = "{cpu}, {threads} threads on {cores} cores, Lampwork on {instruction_set}, {date}."
    return f"{hardware.format(**machine)}\n{versions}."


def publish(stem: Path, machine: dict[str, Any], markdown: str, data: dict[str, Any]) -> None:
    """Prints a report, and writes it to `stem`.md and `stem`.json."""
    text = f"{heading(machine)}\n\n{markdown}\n"
    # JSON has no infinity, which is the error of a result with a NaN.
    finite = json.loads(json.dumps({"machine": machine, "markdown": markdown, **data}), parse_constant=lambda _: None)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(text, "utf-8")
    stem.with_suffix(".json").write_text(json.dumps(finite, indent=2) + "\n")
    typer.echo(text)
    typer.echo(f"Written to {stem}.md and .json", err=True)


def _cpu_name() -> str:
    with contextlib.suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()
