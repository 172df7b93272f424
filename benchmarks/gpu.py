"""`make gpu`: the CUDA tests and then the benchmarks, within a limit of time, with their results in one file.

Each part is a process of its own, so a crash, a hang or a spoilt CUDA context costs only that part. The file is written
again after each. `--device cpu --tiny` rehearses all of it without a GPU.
"""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from xml.etree import ElementTree

import torch
import typer

import lampwork as lw
from benchmarks import gpu_cases, measure
from benchmarks.output import MISSING, RESULTS, chosen, markdown_table
from lampwork.support.cores import usable_cores

ROOT = Path(__file__).parents[1]
SHARES = {"tests": 3} | dict.fromkeys(gpu_cases.PARTS, 1) | {"models": 6}
"""How the time that is left is divided among the parts that are left."""
GRACE_SECONDS = 10
"""What an interrupted part gets to write its results."""


class Outcome(NamedTuple):
    text: str
    ok: bool


class Finished(NamedTuple):
    output: str
    errors: str
    ending: str | None
    """How it ended, unless with a status of 0."""


def run(arguments: list[str], seconds: float) -> Finished:
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = process.wait(max(seconds - GRACE_SECONDS, 0))
            ending = f"It ended with status {status}." if status else None
        except subprocess.TimeoutExpired:
            ending = f"It was stopped after {seconds:.0f} s."
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, or they would disturb the next part
            process.wait()
        output.seek(0)
        errors.seek(0)
        return Finished(output.read(), errors.read(), ending)


def run_tests(selection: list[str], seconds: float) -> Outcome:
    workers = ["--numprocesses", str(usable_cores()), "--dist", "worksteal", "--max-worker-restart", "1000"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["--continue-on-collection-errors", "--tb", "short", "--junit-xml", str(report)]
        finished = run(["-m", "pytest", *workers, *options, *selection], seconds)
        tests = ElementTree.parse(report).findall(".//testcase[@name]") if report.exists() else []

    counts, skips, failures = Counter[str](), Counter[str](), []
    for test in tests:
        verdict = next((one for one in test if one.tag in ("failure", "error", "skipped")), None)
        counts["passed" if verdict is None else "skipped" if verdict.tag == "skipped" else "failed"] += 1
        if verdict is not None and verdict.tag == "skipped":
            skips[verdict.get("message", "")] += 1
        elif verdict is not None:
            failures.append(quoted(f"{test.get('classname')}::{test.get('name')}", verdict.text or ""))
    lines = [", ".join(f"{counts[word]} {word}" for word in ("passed", "failed", "skipped")) + ".", finished.ending]
    lines += ["\n".join(f"- {count} skipped: {reason}" for reason, count in skips.items()), *failures]
    lines += [] if tests else [quoted("Its output", finished.output + finished.errors)]
    return Outcome("\n\n".join(filter(None, lines)), finished.ending is None)


def run_benchmark(arguments: list[str], seconds: float) -> Outcome:
    finished = run(arguments, seconds)
    results = [json.loads(line) for line in finished.output.splitlines() if line.startswith('{"case"')]
    lines = [as_table(results)] if results else []
    lines += [quoted(f"{one['case']}, {one['engine']}", one["failure"]) for one in results if "failure" in one]
    lines += [quoted(finished.ending, finished.errors)] if finished.ending else []
    return Outcome("\n\n".join(lines), finished.ending is None and all(one["ok"] for one in results))


def as_table(results: list[dict[str, Any]]) -> str:
    def figures(one: dict[str, Any]) -> list[str]:
        if "failure" in one:
            return [*[MISSING] * 5, "FAILED"]
        error = f"{one['error']:.0e}" + ("" if one["ok"] else " WRONG")
        starts = (f"{one[name]:.2f}" if one.get(name) else MISSING for name in ("first_s", "warm_s"))
        return [measure.with_spread(one["ms"]), f"{one['speedup']:.2f}x", one.get("rate", MISSING), *starts, error]

    header = ["Case", "Engine", "Call, ms", "Against the first", "Rate", "Cold start, s", "Warm start, s", "Error"]
    return markdown_table(header, [[one["case"], one["engine"], *figures(one)] for one in results], text_columns=2)


def quoted(title: str, log: str) -> str:
    return "\n".join([title, "", *(f"    {line}" for line in log.splitlines()[-40:])])


def describe(device: torch.device) -> str:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU, not a GPU"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    versions += f", transformers {metadata.version('transformers')}, Lampwork {lw.__version__}"
    backends = "\n".join(f"- {name}: {why or 'available'}" for name, why in lw.attention_backends().items())
    return f"# {hardware}\n\n{versions}. Attention backends:\n\n{backends}\n"


def main(
    parts: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(SHARES),
    device: Annotated[str, typer.Option(help="`cpu` rehearses, with the tests that use a stand-in.")] = "cuda",
    tiny: Annotated[bool, typer.Option(help="Shrink every benchmark.")] = False,
    minutes: Annotated[float, typer.Option(min=0, help="For all the parts together.")] = 9,
    output: Annotated[Path, typer.Option(dir_okay=False, help="The results file.")] = RESULTS / "gpu.md",
) -> None:
    """Test and measure Lampwork on a GPU."""
    deadline = time.monotonic() + 60 * minutes
    names, place = chosen(parts, SHARES, "--parts"), torch.device(device)
    if place.type == "cuda" and not torch.cuda.is_available():
        typer.echo(f"This needs a GPU, and torch {torch.__version__} sees none. `--device cpu` rehearses.", err=True)
        raise typer.Exit(2)
    output.parent.mkdir(parents=True, exist_ok=True)
    text, ok = describe(place), True
    for position, name in enumerate(names):
        start = time.monotonic()
        seconds = (deadline - start) * SHARES[name] / sum(SHARES[later] for later in names[position:])
        typer.echo(f"Running {name}, for at most {seconds:.0f} s", err=True)
        if name == "tests":
            outcome = run_tests(["-m", "cuda"] if place.type == "cuda" else ["-k", "cuda and not command"], seconds)
        else:
            outcome = run_benchmark(["-m", gpu_cases.__name__, name, device, *["--tiny"] * tiny], seconds)
        text += f"\n## {name.capitalize()}, {time.monotonic() - start:.0f} s\n\n{outcome.text}\n"
        ok &= outcome.ok
        output.write_text(text, "utf-8")
    typer.echo(f"{text}\nWritten to {output}")
    raise typer.Exit(0 if ok else 1)


if __name__ == "__main__":
    typer.run(main)
