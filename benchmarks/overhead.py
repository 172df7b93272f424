"""What a call costs beside its kernels, guards included, against `torch.compile`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer

import lampwork as lw
from benchmarks import measure, workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish
from lampwork.dispatch.entries.interpreter import extension
from lampwork.runtime.library import Library

CALLS_AT_A_TIME = 50
HEADER = ("Call", "torch.compile, µs", "Lampwork, µs", "Share")


def repeating_first_result(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """A backend that costs nothing, so that Dynamo's own time is left. Inductor's wrappers would add to it."""
    result = graph(*inputs)
    return lambda *_: result


def without_kernels(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
    """It does everything but run its kernels: checks guards, gathers addresses, allocates outputs, and enters C."""
    entry = Library._entry
    with mock.patch.object(Library, "_entry", lambda library, _: entry(library, "lw_prepare")):
        fast = lw.compile(model, fullgraph=True)
        fast(*inputs)
    return fast


def add_one(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.no_grad()
def main(
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    model, tokens = workloads.load("minilm")
    contests = {
        "One operator on four elements": (torch.compile(add_one), lw.compile(add_one), (torch.ones(4),)),
        "MiniLM without its kernels": (
            torch.compile(model, backend=repeating_first_result),
            without_kernels(model, tokens),
            tokens,
        ),
    }
    extension.wait()

    def many_calls(function: Callable[..., Any], inputs: tuple[torch.Tensor, ...]) -> Callable[[], object]:
        return lambda: [function(*inputs) for _ in range(CALLS_AT_A_TIME)]

    results = {}
    for name, (*functions, inputs) in contests.items():
        times = measure.in_turns([many_calls(function, inputs) for function in functions], rounds)
        results[name] = [[1e3 * ms / CALLS_AT_A_TIME for ms in each] for each in times]
    rows = [
        [name, *map(measure.with_spread, (theirs, ours)), f"{statistics.median(ours) / statistics.median(theirs):.2f}"]
        for name, (theirs, ours) in results.items()
    ]
    machine = describe_machine("auto", torch.get_num_threads())
    publish(output / "overhead", machine, markdown_table(HEADER, rows), {"microseconds": results})


if __name__ == "__main__":
    typer.run(main)
