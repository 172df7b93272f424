"""Compiles and exports a tiny model of each architecture, and writes `docs/architectures.md`."""

import json
import multiprocessing
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import lampwork as lw
from benchmarks import measure, tiny_models
from benchmarks.output import RESULTS, describe_machine, heading, markdown_table
from lampwork.support.cores import usable_cores
from lampwork.support.pytorch import operator_log, pytrees
from lampwork.targets.cpu.instruction_sets import choose_instruction_set

PAGE = Path(__file__).parents[1] / "docs/architectures.md"
HEADER = ("Architecture", "Agrees with eager", "Graphs", "Share native", "Exports without torch", "What is left")
_INTRODUCTION = """\
# Architectures

`make architectures` writes this page. Each model is tiny, has random weights, and is called with its library's
defaults. *Share native* is the share of the arithmetic that does not run in torch. A result agrees if it is within a
relative error of 1e-4.
"""


@dataclass
class Outcome:
    name: str
    agrees: bool = False
    graphs: int = 0
    share: float = 0.0
    is_whole: bool = False
    exports: bool = False
    left: str = ""
    seconds: float = 0.0


def _tensors(result: Any) -> list[torch.Tensor]:
    values = (
        [one for one in result.values() if not hasattr(one, "get_seq_length")]
        if hasattr(result, "values") and not isinstance(result, torch.Tensor)
        else result
    )
    return [one.double() for one in pytrees.leaves(values) if isinstance(one, torch.Tensor)]


def _agrees(actual: Any, expected: Any) -> bool:
    pairs = list(zip(_tensors(actual), _tensors(expected), strict=True))
    return bool(pairs) and all(
        one.equal(other) or measure.relative_error(one, other) < measure.TOLERANCE for one, other in pairs
    )


def _operations_in_torch(model: Any, inputs: dict[str, Any]) -> int:
    with operator_log.recording() as calls:
        model(**inputs)
    return sum(call.operations for call in calls)


@torch.no_grad()
def examine(name: str) -> Outcome:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcome, start, left = Outcome(name), time.perf_counter(), list[str]()
    try:
        model, inputs = tiny_models.build(name)
        expected, fast = model(**inputs), lw.compile(model, cache=False)
        outcome.agrees = all(_agrees(fast(**inputs), expected) for _ in range(2))
        outcome.share = 1 - _operations_in_torch(fast, inputs) / _operations_in_torch(model, inputs)
        report = lw.explain(fast)
        left += (*report.fallback_ops, *report.custom_ops, *(one.reason for one in report.graph_breaks))
        left += (note for note in report.notes if "eagerly" in note)
        outcome.graphs, outcome.is_whole = report.graphs, report.graphs == 1 and not left
        with tempfile.TemporaryDirectory() as folder:
            path = lw.export(
                model, (), inputs, path=Path(folder, "model.lwp"), targets=[choose_instruction_set("auto").name]
            )
            package = lw.load(path)
            outcome.agrees &= _agrees(package(**inputs), expected)
            outcome.exports = not package.needs_torch
    except Exception as error:
        left.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    outcome.left, outcome.seconds = "; ".join(dict.fromkeys(left)), time.perf_counter() - start
    return outcome


def page(outcomes: list[Outcome]) -> str:
    def word(is_so: bool) -> str:
        return "yes" if is_so else "no"

    rows = [
        [
            one.name,
            word(one.agrees),
            str(one.graphs),
            f"{one.share:.0%}",
            word(one.exports),
            re.sub(r"[|`]|(?<=\w)\. .*", "", one.left)[:90],
        ]
        for one in outcomes
    ]
    agree, whole, export = (sum(getattr(one, fact) for one in outcomes) for fact in ("agrees", "is_whole", "exports"))
    totals = (
        f"Of {len(outcomes)}, {agree} agree with eager, {whole} run wholly on Lampwork's kernels in one graph, "
        f"and {export} export without torch."
    )
    return "\n".join(
        [
            _INTRODUCTION,
            heading(describe_machine("auto", 1)),
            "",
            totals,
            "",
            markdown_table(HEADER, rows, len(HEADER)),
            "",
        ]
    )


def main(
    only: Annotated[str, typer.Option(help="A regular expression to find in the names. Other results are kept.")] = "",
    jobs: Annotated[int, typer.Option(min=1)] = usable_cores(),
    results: Annotated[Path, typer.Option(dir_okay=False)] = RESULTS / "architectures.json",
) -> None:
    """Takes about 15 minutes on two cores. It fails if any result is wrong."""
    found = (
        {one["name"]: Outcome(**one) for one in json.loads(results.read_text())} if only and results.exists() else {}
    )
    results.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for outcome in pool.map(examine, [name for name in tiny_models.NAMES if re.search(only, name)]):
            typer.echo(outcome, err=True)
            found[outcome.name] = outcome
            results.write_text(json.dumps(list(map(asdict, found.values()))))
    if found.keys() >= set(tiny_models.NAMES):
        PAGE.write_text(page([found[name] for name in tiny_models.NAMES]))
    raise typer.Exit(not all(one.agrees for one in found.values()))


if __name__ == "__main__":
    typer.run(main)
