"""The size and memory of SmolLM2-135M in float32, int8 and int4: as a package, and in a process that quantizes it."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import typer

import lampwork as lw
from benchmarks import measure, real_inputs, workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish

HEADER = ("Weights", "Package, MB", "In use", "Of which private", "Model after lw.quantize", "Peak while quantizing")
_RUN_PACKAGE = """
import json, sys, numpy, lampwork.packaging.loaded
def resident():
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    return numpy.array([1024 * int(fields[name].split()[0]) for name in ("VmRSS", "RssAnon")])
before, package = resident(), lampwork.load(sys.argv[1])
package(numpy.ones((1, 32), numpy.int64))
print(json.dumps((resident() - before).tolist()))
"""


@torch.no_grad()
def sizes(format: str | None, calibrates: bool, path: Path) -> list[int]:
    """In a process of its own. All that it holds beside the weights, once the model has run, is left out."""
    lw.quantize(torch.nn.Linear(64, 64), "int8")
    model, inputs = workloads.load("smollm")
    model(*inputs)
    calibration = real_inputs.calls("smollm", inputs, 8, calibrating=True) if calibrates else None
    floats = measure.page_in_weights(model)
    empty = measure.resident_bytes()["anonymous"] - floats
    peak = floats + (measure.peak_bytes(lambda: lw.quantize(model, format, calibration)) if format else 0)
    after = measure.resident_bytes()["anonymous"] - empty
    lw.export(model, inputs, path=path)
    in_use = json.loads(subprocess.check_output([sys.executable, "-c", _RUN_PACKAGE, path]))
    return [path.stat().st_size, *in_use, after, peak]


def main(output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS) -> None:
    """A package's memory is what loading it and one call of 32 tokens add to a process without torch."""
    found = {}
    for format, calibrates in ((None, False), ("int8", False), ("int4", False), ("int4", True)):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            title = (format or "float32") + ", calibrated" * calibrates
            found[title] = pool.submit(sizes, format, calibrates, Path(folder) / "model.lwp").result()
    size, in_use, _, model, _ = found["float32"]
    rows = [
        [
            title,
            *(
                f"{one / 1e6:.0f} ({one / whole:.0%})"
                for one, whole in zip(row, (size, in_use, in_use, model, model), strict=True)
            ),
        ]
        for title, row in found.items()
    ]
    publish(output / "footprint", describe_machine("auto", torch.get_num_threads()), markdown_table(HEADER, rows), {})


if __name__ == "__main__":
    typer.run(main)
