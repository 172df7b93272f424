"""Runs the benchmarks that `docs/benchmarks.md` reports, one after another, and writes that page from `page.md`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.output import RESULTS, heading
from benchmarks.workloads import OTHERS, TRAINING

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
PEERS = "onnxruntime,openvino"
UNTUNED = "distilbert,t5,dinov2,convnext,mobilenet"
LIBRARIES = ("lstm", "lstm-16", "experts", "speech")
WIDER = [name for name in OTHERS if name not in (*LIBRARIES, "gpt2")]  # the export engines get left padding wrong
RUNS = {
    "inference": f"compare --engines inductor,{PEERS},lampwork",
    "wider": f"compare --engines {PEERS},lampwork --skip-cold --workloads {','.join(WIDER)}",
    "libraries": f"compare --engines {PEERS},lampwork --skip-cold --rounds 2 --workloads {','.join(LIBRARIES)}",
    "training": f"compare --engines inductor,lampwork --rounds 2 --workloads {','.join(TRAINING)}",
    "fine_tune": "fine_tune",
    "other_starts": f"compare --engines inductor,lampwork --rounds 1 --workloads {UNTUNED}",
    "breaks": "compare --engines inductor,lampwork --rounds 1 --workloads bert-break",
    "starts": "starts",
    "occupancy": "occupancy",
    "int8": "int8",
    "accuracy": "accuracy",
    "footprint": "footprint",
    "decode": "decode --rounds 3",
    "llama_cpp": "llama_cpp --llama-bench {llama_bench}",
    "soak": "soak",
    "overhead": "overhead",
    "serving": "serving",
    "attention": "attention",
    "packages": "packages --workloads minilm,resnet",
    "offload": "offload",
}


def main(
    llama_bench: Annotated[Path, typer.Option(exists=True, help="llama.cpp's program, built with GGML_NATIVE=ON.")],
    resume: Annotated[bool, typer.Option("--resume", help="Keep what an interrupted run has finished.")] = False,
) -> None:
    """Takes over two hours on two cores."""
    folder, results = RESULTS / "page", {}
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    for name, command in RUNS.items():
        module, *arguments = (word.format(llama_bench=llama_bench) for word in command.split())
        if not (path := folder / name / f"{module}.json").exists():
            subprocess.run(
                [sys.executable, "-m", f"benchmarks.{module}", *arguments, "--output", path.parent],
                check=name != "libraries",
            )
        results[name] = json.loads(path.read_text())
    page = (HERE / "page.md").read_text().format(machine=heading(results["inference"]["machine"]), **results)
    (DOCS / "benchmarks.md").write_text(page)
    shutil.copy(folder / "inference/compare.svg", DOCS / "inference.svg")


if __name__ == "__main__":
    typer.run(main)
