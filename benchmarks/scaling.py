"""How the time and memory of compiling grow with a model. Each size runs in a process of its own."""

import functools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish
from lampwork.dispatch.backends.native import compile_native
from lampwork.support.config import resolve

WIDTH = 32
HEADER = ("Program", "Size", "First call, s", "Of which Lampwork's backend, s", "Peak growth, MB", "Kernels")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(self.norm(x)).relu()


def chain(length: int, x: Tensor) -> Tensor:
    """No two steps have the same constant, so nothing can be shared."""
    for step in range(length // 2):
        x = (x + step / length).sin()
    return x


def blocks(count: int) -> nn.Module:
    layers = (nn.TransformerEncoderLayer(WIDTH, 4, dropout=0.0) for _ in range(count))
    return nn.Sequential(*layers)


PROGRAMS: dict[str, tuple[Callable[[int], Callable[[Tensor], Tensor]], tuple[int, ...]]] = {
    "layers": (lambda count: nn.Sequential(*(Block() for _ in range(count))), (10, 100, 1000)),
    "repeated blocks": (blocks, (4, 12, 48)),
    "chain of operators": (lambda length: functools.partial(chain, length), (100, 1000, 10_000)),
}


@torch.no_grad()
def trial(name: str, size: int) -> dict[str, Any]:
    facts: dict[str, Any] = {"program": name, "size": size}

    def timed_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        start = time.perf_counter()
        executable = compile_native(graph, inputs, resolve(strict=True))
        facts.update(backend_seconds=time.perf_counter() - start, kernels=executable.kernels)
        return executable.run

    x, program = torch.randn(8, WIDTH), PROGRAMS[name][0](size)
    with tempfile.TemporaryDirectory() as cache, lw.options(cache_dir=cache):
        lw.compile(nn.Linear(WIDTH, 1))(x)  # imports, and the tuned kernels, are the same at every size
        expected = program(x)
        compile = lw.compile_repeated_blocks if name == "repeated blocks" else lw.compile
        peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        result = compile(program, fullgraph=True, backend=timed_backend)(x)
        facts["seconds"] = time.perf_counter() - start
    facts["growth_bytes"] = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak)
    assert measure.relative_error(result, expected) < measure.TOLERANCE
    return facts


def main(output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS) -> None:
    """Measure the first call of ever longer programs."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        trials = [pool.apply(trial, (name, size)) for name, (_, sizes) in PROGRAMS.items() for size in sizes]
    rows = [
        [
            t["program"],
            str(t["size"]),
            f"{t['seconds']:.2f}",
            f"{t['backend_seconds']:.2f}",
            f"{t['growth_bytes'] / 1e6:.0f}",
            str(t["kernels"]),
        ]
        for t in trials
    ]
    publish(
        output / "scaling",
        describe_machine("auto", torch.get_num_threads()),
        markdown_table(HEADER, rows),
        {"results": trials},
    )


if __name__ == "__main__":
    typer.run(main)
