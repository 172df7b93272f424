"""Matmul and convolution over the shapes of real models, beside torch, to find cliffs."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.kernels import convolution, matmul, measure
from benchmarks.output import RESULTS, describe_machine, markdown_table, progress_display, publish
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from tests.targets.cpu.kernels.harness import Kernels

WIDTHS = ((96, 384), (320, 1280), (384, 1536), (576, 1536), (768, 3072), (896, 4864), (1024, 4096))
"""Of the residual stream and the MLP, in Swin, Stable Diffusion, MiniLM, SmolLM2, BERT, Qwen2 and BERT-large."""
TOKENS = (1, 3, 5, 9, 13, 24, 37, 65, 111, 197, 577)
STAGES = ((64, 56), (128, 28), (256, 14), (512, 7), (64, 33), (128, 17), (320, 32), (640, 16))
"""Channels and side, in ResNet at two image sizes and in Stable Diffusion."""
MOBILE_STAGES = ((16, 112), (24, 56), (32, 28), (64, 14), (96, 14), (160, 7))
WORST_SHOWN = 12


def shapes() -> Iterator[tuple[Any, ...]]:
    for width, hidden in WIDTHS:
        for depth, columns in ((width, width), (width, hidden), (hidden, width)):
            yield from ((matmul, "linear", rows, depth, columns) for rows in TOKENS)
    for depth, columns in ((768, 2304), (768, 768), (3072, 768)):  # GPT-2 keeps its weights transposed
        yield from ((matmul, "plain", rows, depth, columns) for rows in TOKENS)
    for channels, side in STAGES:
        for batch in (1, 3) if channels * side <= 4096 else (1,):
            yield convolution, "dense", batch, channels, 4 * channels, side, 1
            yield convolution, "dense", batch, 4 * channels, channels, side, 1
            yield convolution, "dense", batch, channels, channels, side, 3
            yield convolution, "dense", batch, channels, 2 * channels, side, 3, 2
    for channels, side in MOBILE_STAGES:
        yield convolution, "dense", 1, channels, 6 * channels, side, 1
        yield convolution, "dense", 1, 6 * channels, channels, side, 1
        for window, stride in ((3, 1), (3, 2), (5, 1), (7, 1)):
            yield convolution, "depthwise", 1, 6 * channels, 6 * channels, side, window, stride
    for outputs, window, stride in ((64, 7, 2), (32, 3, 2), (96, 4, 4), (768, 16, 16), (64, 3, 1)):
        yield convolution, "dense", 1, 3, outputs, 224, window, stride


def main(
    pattern: Annotated[str, typer.Argument(help="A regular expression that chooses shapes by name.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 2,
    cpu_target: str = "auto",
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """On one thread, since the kernels' test harness and torch have pools of their own."""
    torch.set_num_threads(1)
    kernels, results = Kernels(choose_instruction_set(cpu_target)), {}
    named = {" ".join(map(str, [make.__name__, *rest])): (make, *rest) for make, *rest in shapes()}
    with progress_display() as progress:
        for name in progress.track([name for name in named if re.search(pattern, name)], update_period=5):
            case = named[name][0](kernels, *named[name][1:])
            ours, theirs = measure(kernels, case, 1, rounds, with_torch=True)
            results[name] = {"gflops": case.flops / ours / 1e9, "over_torch": theirs / ours}

    summary = []
    for kind in ("matmul linear", "matmul plain", "convolution dense", "convolution depthwise"):
        if gains := [one["over_torch"] for name, one in results.items() if name.startswith(kind)]:
            figures = statistics.geometric_mean(gains), min(gains)
            summary.append([kind, str(len(gains)), *(f"{gain:.2f}x" for gain in figures)])
    worst = sorted(results.items(), key=lambda item: item[1]["over_torch"])[:WORST_SHOWN]
    rows = [[name, f"{one['gflops']:.1f}", f"{one['over_torch']:.2f}x"] for name, one in worst]
    tables = (
        markdown_table(("Kind", "Shapes", "Over torch, mean", "Least"), summary),
        markdown_table(("The worst", "GFLOP/s", "Over torch"), rows),
    )
    publish(output / "shapes", describe_machine(cpu_target, 1), "\n\n".join(tables), {"results": results})


if __name__ == "__main__":
    typer.run(main)
