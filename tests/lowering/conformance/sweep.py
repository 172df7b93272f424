"""`make conformance`: torch's own operator samples, through Lampwork. Each operator runs in a process of its own."""

import json
import multiprocessing
import multiprocessing.connection
import os
import re
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import Progress

from lampwork.support import config
from lampwork.support.cores import usable_cores
from tests.lowering.conformance import table, trials

RESULTS = Path("build/conformance.jsonl")
TABLE = Path("docs/internals/operators.md")


def work(name, modes, samples, pipe):
    for mode in modes:
        pipe.send(trials.run(name, mode, max(samples // 3, 1) if mode.dynamic else samples))
    pipe.close()


def sweep(tasks, samples, jobs):
    """Yields a verdict for each operator and mode. A crash is a failure of the mode that it happened in."""
    waiting, running = list(reversed(tasks)), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name, modes = waiting.pop()
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.get_context("fork").Process(target=work, args=(name, modes, samples, theirs))
            process.start()
            theirs.close()
            running[ours] = (process, name, list(modes))
        for pipe in multiprocessing.connection.wait(list(running)):
            process, name, modes = running[pipe]
            try:
                verdict = pipe.recv()
            except EOFError:
                process.join()
                del running[pipe]
                if not modes:
                    continue
                verdict = trials.Verdict(name, str(modes[0]), failures=[f"crashed with status {process.exitcode}"])
                waiting.append((name, modes[1:]))
            modes.pop(0)
            yield verdict


def main(
    operators: Annotated[str, typer.Option(help="A regular expression that whole names must match.")] = ".*",
    modes: Annotated[str, typer.Option(help='One to find in "backward float32 dynamic" and the like.')] = "",
    samples: Annotated[int, typer.Option(min=1, help="For each operator and mode; a third with dynamic sizes.")] = 6,
    jobs: Annotated[int, typer.Option(min=1)] = usable_cores(),
    results: Annotated[Path, typer.Option(help="Verdicts are added here.")] = RESULTS,
    resume: Annotated[bool, typer.Option(help="Skip what has passed in the results.")] = False,
):
    """Exits with 1 on a wrong answer or a crash. Results that cover everything are written to the docs."""
    torch.set_num_threads(1)  # OpenMP's threads would not survive the forks
    results.parent.mkdir(parents=True, exist_ok=True)
    earlier = map(json.loads, results.read_text().splitlines()) if resume and results.exists() else ()
    verdicts = {(v.operator, v.mode): v for v in (trials.Verdict(**fields) for fields in earlier)}
    passed = {key for key, verdict in verdicts.items() if not verdict.failures}
    chosen = [mode for mode in trials.MODES if re.search(modes, str(mode))]
    names = [name for name in trials.opinfos() if re.fullmatch(operators, name)]
    tasks = [(name, left) for name in names if (left := [mode for mode in chosen if (name, str(mode)) not in passed])]

    failed = False
    os.environ.setdefault("LAMPWORK_CACHE", "0")  # every trial compiles one function, so they would queue for its lock
    with results.open("a" if resume else "w") as log, Progress(auto_refresh=False) as progress:
        for name, mode in (("add", trials.MODES[1]), ("matmul", trials.Mode("float32", True, "backward"))):
            trials.run(name, mode, 2)  # the children inherit what this imports and builds
        bar = progress.add_task("", total=sum(len(modes) for _, modes in tasks))
        for verdict in sweep(tasks, samples, jobs):
            verdicts[verdict.operator, verdict.mode] = verdict
            print(json.dumps(trials.as_json(verdict)), file=log, flush=True)
            for failure in verdict.failures[:2]:
                failed = True
                print(f"{verdict.operator}, {verdict.mode}: {' '.join(failure.split())[:420]}", flush=True)
            progress.update(bar, advance=1, description=verdict.operator, refresh=True)
    if config.resolve().backend == "auto" and len(verdicts) == len(trials.opinfos()) * len(trials.MODES):
        TABLE.write_text(table.as_markdown(list(verdicts.values())))
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
