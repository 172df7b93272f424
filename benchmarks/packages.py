"""Exporting, starting and calling a package, beside AOTInductor and `lw.compile`.

Each export has a process and empty caches of its own. A start is timed from outside, from the new process to its exit
with one result; a package's has no torch to import and nothing on its PATH.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import lampwork as lw
from benchmarks import measure
from benchmarks import workloads as models
from benchmarks.output import RESULTS, chosen, describe_machine, markdown_table, progress_display, publish

STARTS = {
    "model.lwp": """
import sys; sys.modules["torch"] = None
import numpy as np, lampwork as lw
result = lw.load("model.lwp")(*np.load("inputs.npz").values())
""",
    "model.pt2": """
import numpy as np, torch
from torch._inductor import aoti_load_package
result = aoti_load_package("model.pt2")(*map(torch.from_numpy, np.load("inputs.npz").values())).numpy()
""",
}
FINISH = 'np.save("result.npy", result); import os; os._exit(0)'
HEADER = (
    *("Workload", "Export: AOTInductor, s", "Lampwork, s", "Start: AOTInductor, s", "Lampwork, s"),
    *("Call: lw.compile, ms", "Package, ms"),
)


@torch.no_grad()
def export(workload: str, path: Path) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["LAMPWORK_CACHE_DIR"] = tempfile.mkdtemp(dir=path.parent)
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=path.parent)  # for precompiled headers
    model, inputs = models.load(workload)
    np.savez(path.with_name("inputs.npz"), *(x.numpy() for x in inputs))
    np.save(path.with_name("expected.npy"), model(*inputs).numpy())
    start = time.perf_counter()
    if path.suffix == ".lwp":
        lw.export(model, inputs, path=path, strict=True)
    else:
        torch._inductor.aoti_compile_and_package(torch.export.export(model, inputs), package_path=str(path))
    return time.perf_counter() - start


def start(path: Path) -> float:
    environment = os.environ | ({"PATH": ""} if path.suffix == ".lwp" else {})
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", STARTS[path.name] + FINISH], cwd=path.parent, env=environment, check=True)
    seconds = time.perf_counter() - began
    result, expected = (torch.from_numpy(np.load(path.with_name(f"{name}.npy"))) for name in ("result", "expected"))
    assert measure.relative_error(result, expected) < measure.TOLERANCE
    return seconds


@torch.no_grad()
def calls(workload: str, path: Path, rounds: int) -> list[list[float]]:
    """Both run on torch's threads, so they can share a process."""
    model, inputs = models.load(workload)
    compiled, package = lw.compile(model, fullgraph=True), lw.load(path)
    lw.warmup(compiled, [inputs])
    return measure.in_turns([lambda: compiled(*inputs), lambda: package(*inputs)], rounds)


def trial(workload: str, rounds: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        paths = [Path(folder, name) for name in ("model.pt2", "model.lwp")]
        return {
            "export_seconds": [pool.apply(export, (workload, path)) for path in paths],
            "start_seconds": [statistics.median(start(path) for _ in range(rounds)) for path in paths],
            "call_ms": pool.apply(calls, (workload, paths[1], rounds)),
        }


def main(
    workloads: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(models.NAMES),
    rounds: Annotated[int, typer.Option(min=1, help="Of starts, and of at least ten timed calls.")] = 3,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Measure packages."""
    trials = {}
    with progress_display() as progress:
        for name in progress.track(chosen(workloads, models.NAMES, "--workloads")):
            trials[name] = trial(name, rounds)
            progress.console.print(name, trials[name], markup=False, highlight=False)
    rows = [
        [name, *(f"{s:.2f}" for s in t["export_seconds"] + t["start_seconds"]), *map(measure.with_spread, t["call_ms"])]
        for name, t in trials.items()
    ]
    pairs = [[t["export_seconds"], t["start_seconds"], map(statistics.median, t["call_ms"])] for t in trials.values()]
    gains = [statistics.geometric_mean(a / b for a, b in column) for column in zip(*pairs, strict=True)]
    rows.append(["Mean gain", *(cell for gain in gains for cell in ("", f"{gain:.2f}x"))])
    publish(
        output / "packages", describe_machine("auto", torch.get_num_threads()), markdown_table(HEADER, rows), trials
    )


if __name__ == "__main__":
    typer.run(main)
