"""How busy a server's many threads would be, by `time_kernels`' simulation."""

from pathlib import Path
from typing import Annotated

import torch
import typer

import lampwork as lw
from benchmarks import workloads
from benchmarks.output import RESULTS, chosen, describe_machine, markdown_table, publish

BATCHES, TEAMS = (1, 16), (16, 64)


@torch.no_grad()
def main(
    names: Annotated[str, typer.Option("--workloads", help="Comma-separated.")] = ",".join(workloads.NAMES),
    kernels: Annotated[int, typer.Option(min=0, help="How many of the slowest kernels to print.")] = 0,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    rows = []
    for name in chosen(names, workloads.NAMES + workloads.OTHERS, "--workloads"):
        model, inputs = workloads.load(name)
        fast = lw.compile(model, fullgraph=True, dynamic=False)
        for batch in BATCHES:
            batched = [one[:1].repeat(batch, *[1] * (one.dim() - 1)) for one in inputs]
            repeats = 1 if batch > 1 else 5
            alone, *teams = (lw.time_kernels(lambda: fast(*batched), repeats=repeats, threads=n) for n in (1, *TEAMS))  # noqa: B023
            seconds = [sum(one.seconds for one in times.kernels) for times in (alone, *teams)]
            cells = (
                f"{team.busy_share:.0%}, {seconds[0] / taken:.1f}x"
                for team, taken in zip(teams, seconds[1:], strict=True)
            )
            rows.append([name, str(batch), *cells])
            if kernels:
                print(f"{name}, batch {batch}:", *str(teams[-1]).splitlines()[: kernels + 2], sep="\n", flush=True)
    table = markdown_table(("Workload", "Batch", *(f"{count} threads" for count in TEAMS)), rows)
    publish(output / "occupancy", describe_machine("auto", 1), table, {})


if __name__ == "__main__":
    typer.run(main)
