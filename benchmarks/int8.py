"""Int8 beside the int8 of ONNX Runtime, which is dynamic, and of OpenVINO, which NNCF calibrates."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.compare import Method
from benchmarks.engines import ENGINES, REFERENCE, SUBJECT
from benchmarks.output import MISSING, RESULTS, chosen, describe_machine, markdown_table, publish
from benchmarks.results import Result
from benchmarks.workloads import NAMES, OTHERS, REAL
from lampwork.support.cores import usable_cores

UNCALIBRATED = ("minilm", "bert", "smollm", "dit", "dinov2", "whisper")
CALIBRATED = ("resnet", "mobilenetv3")
PEERS = ("onnxruntime-int8", "openvino-int8")


def measure(method: Method, workload: str) -> dict[str, Result]:
    ours = "calibrated" if workload in CALIBRATED else "int8"
    results = {engine: Result(tolerance=float("inf")) for engine in (REFERENCE, *PEERS, SUBJECT, ours)}
    method.measure(workload + REAL, results, lambda step: typer.echo(step, err=True))
    return results


def table(rows: dict[str, dict[str, Result]]) -> str:
    def cell(result: Result) -> str:
        if result.failure:
            return MISSING
        errors = f"{(result.warm or result.cold)['error_in_norm']:.1%}, {result.relative_error:.1%}"
        return f"{result.ms:.3g} ±{result.spread:.0%} ({errors})"

    lines, gains = [], []
    for workload, results in rows.items():
        _, *peers, floats, ours = results.values()
        gains.append(min(peer.ms for peer in peers if not peer.failure) / ours.ms)
        lines.append([workload, *map(cell, peers), f"{floats.ms:.3g}", cell(ours), f"{gains[-1]:.2f}x"])
    header = (
        "Workload",
        *(ENGINES[peer].title for peer in PEERS),
        "Lampwork, float32",
        "Lampwork",
        "Over the faster peer",
    )
    return markdown_table(
        header, [*lines, ["Geometric mean", "", "", "", "", f"{statistics.geometric_mean(gains):.2f}x"]]
    )


def main(
    workloads: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(UNCALIBRATED + CALIBRATED),
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of at least ten timed calls.")] = 3,
    threads: Annotated[int, typer.Option(min=1)] = usable_cores(),
    cpu_target: Annotated[str, typer.Option(help="The instruction set. ONNX Runtime cannot be held to it.")] = "auto",
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results and logs.")] = RESULTS,
) -> None:
    """Times are in ms, with four calls' relative error in norm and at worst. Lampwork calibrates only classifiers."""
    method = Method(rounds, threads, cpu_target, False, output.absolute())
    found = {workload: measure(method, workload) for workload in chosen(workloads, NAMES + OTHERS, "--workloads")}
    kinds = {"uncalibrated": False, "calibrated": True}
    split = {
        kind: {name: row for name, row in found.items() if (name in CALIBRATED) == wanted}
        for kind, wanted in kinds.items()
    }
    tables = {kind: table(rows) for kind, rows in split.items() if rows}
    publish(output / "int8", describe_machine(cpu_target, threads), "\n\n".join(tables.values()), {"tables": tables})


if __name__ == "__main__":
    typer.run(main)
