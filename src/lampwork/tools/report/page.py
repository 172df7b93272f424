"""The report as one HTML file. The template escapes all text, and the page may load nothing."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from lampwork.ir.nodes import SourceLine
from lampwork.support.errors import ToolchainError
from lampwork.targets.listing import Listing
from lampwork.tools.report import figures
from lampwork.tools.report.ceilings import ceilings_in_force

if TYPE_CHECKING:
    from lampwork.tools.report.timing import KernelTimes

_ASSETS = Path(__file__).parent / "assets"
_LINES_OF_CONTEXT = 3


class TableRow(NamedTuple):
    """A line of the user's source."""

    number: int
    text: str
    places: Sequence[int]
    """Indices into `Listing.lines`. A line that is shown only as context has none."""


def render(report: Any, times: KernelTimes | None) -> str:
    """`report` is the `Report` that asks to be saved."""
    programs = list(map(Listing.unpack, report.listings))
    style, script = ((_ASSETS / name).read_text("utf-8") for name in ("page.css", "page.js"))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["file_name"] = lambda path: Path(path).name
    return environment.get_template("page.html").render(
        report=report,
        times=times,
        phases=sorted(report.compile_seconds.items(), key=lambda item: -item[1]),
        fallbacks=_fallbacks(report.fallback_ops + report.custom_ops, programs),
        programs=programs,
        roofline=_roofline(programs, times),
        excerpts=_excerpts,
        figures=figures,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _fallbacks(operators: Sequence[str], programs: Sequence[Listing]) -> list[tuple[str, int, list[SourceLine]]]:
    """Each operator, with its uses and their lines."""
    lines: defaultdict[str, dict[SourceLine, None]] = defaultdict(dict)
    for program in programs:
        for step in program.steps:
            lines[step.name].update(dict.fromkeys(program.lines[place] for place in step.lines))
    return [(name, uses, list(lines[name])) for name, uses in Counter(operators).most_common()]


def _roofline(programs: Sequence[Listing], times: KernelTimes | None) -> figures.Roofline | None:
    if times is not None:
        dots = [(one.kernel, one.line, one.operations, one.bytes, one.seconds) for one in times.kernels]
        return figures.roofline(list(map(figures.Work._make, dots)), times.ceilings)
    planned = {
        figures.Work(step.name, "".join(str(program.lines[n]) for n in step.lines[:1]), step.operations, step.bytes, 0)
        for program in programs
        for step in program.steps
        if step.bytes
    }
    with contextlib.suppress(ToolchainError):  # a warm start needs no compiler, and the ceilings do
        return figures.roofline(sorted(planned), ceilings_in_force()) if planned else None
    return None


def _excerpts(lines: Sequence[SourceLine]) -> Iterator[tuple[str, list[TableRow]]]:
    """The user's source lines, by file. A file that has changed or gone shows only the lines that were recorded."""
    files: defaultdict[str, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, line in enumerate(lines):
        files[line.file][line.line].append(place)
    for file, places in files.items():
        linecache.checkcache(file)
        texts = {number: lines[found[0]].text for number, found in places.items()}
        if all(linecache.getline(file, number).strip() == text for number, text in texts.items()):
            near = {number + step for number in places for step in range(-_LINES_OF_CONTEXT, _LINES_OF_CONTEXT + 1)}
            texts = {number: text.rstrip() for number in near if (text := linecache.getline(file, number))}
        yield file, [TableRow(number, texts[number], places.get(number, ())) for number in sorted(texts)]
