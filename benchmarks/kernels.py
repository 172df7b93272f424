"""Times the tuned kernels beside torch and the machine's peak: `make bench WHAT=kernels`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from lampwork.attn.backends import native
from lampwork.attn.problem import Problem
from lampwork.targets.cpu.instruction_sets import choose_instruction_set
from tests.targets.cpu.kernels.harness import Kernels

ROTATED_BYTES = 128 << 20  # more than an L3 holds: in a model, a layer's weights have left the cache by its next turn
MOST_COPIES = 256
FLOPS_PER_ROUND = 2e9
PEAK_SAMPLES = 50


@dataclass
class Case:
    """`ours` and `theirs` take the tensors of `rotated`, which are replaced by equal copies from call to call."""

    flops: float
    rotated: tuple[Tensor, ...]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


def matmul(kernels: Kernels, form: str, rows: int, depth: int, columns: int, dtype: str = "float32") -> Case:
    left = torch.randn(depth, rows).T if form == "gradient" else torch.randn(rows, depth)
    right = torch.randn(columns, depth).T if form == "linear" else torch.randn(depth, columns)
    left, right, output = left.to(getattr(torch, dtype)), right.to(getattr(torch, dtype)), torch.zeros(rows, columns)
    return Case(
        2 * rows * depth * columns, (right,), lambda right: kernels.describe_matmul(left, right, output), left.matmul
    )


def convolution(
    kernels: Kernels, form: str, batch: int, inputs: int, outputs: int, size: int, window: int, stride: int = 1
) -> Case:
    settings = {"stride": stride, "padding": (window - 1) // 2, "groups": inputs if form == "depthwise" else 1}
    image, weight = (
        torch.randn(batch, inputs, size, size),
        torch.randn(outputs, inputs // settings["groups"], window, window),
    )
    if form == "channels-last":
        image, weight = (tensor.to(memory_format=torch.channels_last) for tensor in (image, weight))
    output = F.conv2d(image, weight, **settings).contiguous()
    return Case(
        2 * output.numel() * weight[0].numel(),
        (weight,),
        lambda weight: kernels.describe_convolution(image, weight, output, **settings),
        lambda weight: F.conv2d(image, weight, **settings),
    )


def attention(
    kernels: Kernels, form: str, batch: int, heads: int, dim: int, queries: int, keys: int, dtype: str = "float32"
) -> Case:
    key_heads, causal = heads // 3 if form == "grouped" else heads, form == "causal"
    query, key, value = (
        torch.randn(batch, *shape, dim, dtype=getattr(torch, dtype)).transpose(1, 2)
        for shape in [(queries, heads), (keys, key_heads), (keys, key_heads)]
    )
    if queries == 1:  # as in a cache of keys and values
        key, value = key.contiguous(), value.contiguous()
    mask = torch.rand(queries, keys) < 0.9 if form == "masked" else None
    full_mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    results = torch.zeros(batch, queries, heads, dim, dtype=query.dtype), torch.zeros(batch, queries, heads)

    def describe(key: torch.Tensor = key, value: torch.Tensor = value) -> native.Forward:
        operands = (x.transpose(1, 2) for x in (query, key, value))
        return native.describe(Problem(*operands, full_mask, causal="top_left" if causal else "none"), *results)

    return Case(
        (2 if causal else 4) * batch * heads * queries * keys * dim,
        (key, value) if queries == 1 else (),
        describe,
        lambda key=key, value=value: F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, enable_gqa=key_heads < heads
        ),
    )


def shapes() -> Iterator[tuple[Any, ...]]:
    """Each is a function above and its arguments."""
    for rows in (1, 2, 4, 7, 8, 12, 16, 17, 32, 50, 77, 128, 512, 2048):
        yield matmul, "linear", rows, 768, 3072
    for shape in [(16, 384, 384), (16, 384, 1536), (16, 1536, 384), (32, 576, 192), (32, 576, 1536), (1, 576, 49152)]:
        yield matmul, "linear", *shape
    for shape in [(128, 768, 768), (128, 3072, 768), (512, 384, 384), (512, 384, 1536), (512, 1536, 384)]:
        yield matmul, "linear", *shape
    for shape in [(2048, 64, 64), (2048, 64, 512), (197, 769, 1001), (256, 8192, 1024)]:
        yield matmul, "linear", *shape
    for rows in (1, 32, 128):
        yield matmul, "linear", rows, 768, 3072, "bfloat16"
    for rows in (1, 4, 8, 16, 32, 128, 512):
        yield matmul, "plain", rows, 768, 3072
    for shape in [(768, 128, 3072), (768, 2048, 768)]:
        yield matmul, "gradient", *shape

    yield convolution, "dense", 1, 3, 64, 224, 7, 2
    for channels, size in [(64, 56), (128, 28), (256, 14), (512, 7)]:
        yield convolution, "dense", 1, channels, 4 * channels, size, 1
        yield convolution, "dense", 1, 4 * channels, channels, size, 1
        yield convolution, "dense", 1, channels, channels, size, 3
    for shape in [(128, 128, 56, 3, 2), (512, 512, 14, 3, 2), (512, 1024, 28, 1, 2), (3, 768, 224, 16, 16)]:
        yield convolution, "dense", 1, *shape
    for shape in [
        (64, 64, 32),
        (192, 64, 32),
        (128, 128, 16),
        (384, 128, 16),
        (256, 256, 8),
        (512, 256, 8),
        (64, 4, 32),
    ]:
        yield convolution, "dense", 2, *shape, 3
    for window in (1, 3):
        yield convolution, "channels-last", 1, 128, 128, 28, window
    for channels, *shape in [(32, 112, 3), (96, 112, 3, 2), (96, 56, 7), (384, 14, 3), (384, 14, 7), (960, 7, 3)]:
        yield convolution, "depthwise", 1, channels, channels, *shape

    for shape in [(1, 12, 32, 16, 16), (1, 12, 64, 128, 128), (2, 6, 64, 256, 256), (2, 4, 16, 1024, 1024)]:
        yield attention, "full", *shape
    for shape in [(2, 4, 16, 1024, 77), (1, 1, 128, 128, 13568), (3, 1, 32, 77, 8504), (1, 12, 64, 1024, 1024)]:
        yield attention, "full", *shape
    yield attention, "causal", 1, 9, 64, 32, 32
    yield attention, "causal", 1, 12, 64, 1024, 1024
    yield attention, "masked", 1, 12, 64, 128, 128
    for form, dtype in [("full", "float32"), ("full", "float16"), ("grouped", "float32")]:
        yield attention, form, 1, 9, 64, 1, 4096, dtype


def seconds_of(call: Callable[..., Any], arguments: tuple[Tensor, ...]) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure(kernels: Kernels, case: Case, threads: int, rounds: int, with_torch: bool) -> tuple[float, float]:
    """Our seconds and torch's. Each is the lower quartile of its calls, which other processes disturb least."""
    size = sum(tensor.nbytes for tensor in case.rotated)
    count = min(math.ceil(ROTATED_BYTES / size), MOST_COPIES) if size else 1
    copies = [tuple(tensor.clone() for tensor in case.rotated) for _ in range(count)]
    calls = rounds * min(math.ceil(FLOPS_PER_ROUND / case.flops), 16)
    turns = [copies[call % count] for call in range(calls)]
    ours = kernels.run([case.ours(*tensors) for tensors in turns], threads, poison=False)
    theirs = [seconds_of(case.theirs, tensors) for tensors in turns] if with_torch else [math.nan] * calls
    return sorted(ours)[calls // 4], sorted(theirs)[calls // 4]


def main(
    pattern: Annotated[str, typer.Argument(help="A regular expression that chooses rows by name.")] = "",
    threads: int = 1,
    rounds: int = 5,
    cpu_target: str = "auto",
    cc: str | None = None,
    with_torch: bool = True,
) -> None:
    """Convolutions count the operations of the direct form, so Winograd's can pass the peak."""
    torch.set_num_threads(threads)
    kernels = Kernels(choose_instruction_set(cpu_target), cc)
    peak = threads * max(kernels.library.peak_flops() for _ in range(PEAK_SAMPLES))
    print(f"{kernels.target.name}, threads: {threads}, peak: {peak / 1e9:.0f} GFLOP/s")
    print(f"{'':48}{'µs':>9}{'GFLOP/s':>9}{'of peak':>9}{'GB/s':>7}{'torch':>8}")
    for make, *arguments in shapes():
        name = " ".join(map(str, [make.__name__, *arguments]))
        if re.search(pattern, name):
            case = make(kernels, *arguments)
            ours, theirs = measure(kernels, case, threads, rounds, with_torch)
            speed, bandwidth = case.flops / ours, sum(tensor.nbytes for tensor in case.rotated) / ours
            figures = f"{ours * 1e6:9.1f}{speed / 1e9:9.1f}{speed / peak:9.0%}{bandwidth / 1e9:7.1f}"
            print(f"{name:48}{figures}{case.flops / theirs / 1e9:8.1f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
