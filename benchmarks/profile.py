"""Each kernel's time, source line, and share of the machine's ceiling."""

from typing import Annotated

import torch
import typer

import lampwork as lw
from benchmarks import workloads
from benchmarks.output import chosen


@torch.no_grad()
def main(
    names: Annotated[str, typer.Option("--workloads", help="Comma-separated.")] = ",".join(workloads.NAMES),
    rows: Annotated[int, typer.Option(min=1, help="How many of the slowest kernels to show.")] = 20,
    repeats: Annotated[int, typer.Option(min=1)] = 15,
) -> None:
    """Options, such as LAMPWORK_FREEZE, come from the environment."""
    for name in chosen(names, workloads.NAMES + workloads.OTHERS, "--workloads"):
        model, inputs = workloads.load(name)
        fast = lw.compile(model, fullgraph=True)
        lines = str(lw.time_kernels(lambda: fast(*inputs), repeats=repeats)).splitlines()  # noqa: B023
        print(f"{name}: {lines[0]}")
        print(*lines[1 : rows + 2], "", sep="\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
