"""A 2 GB model of 32 blocks, offloaded to disk, beside itself in memory and diffusers' offload.

Each engine has a process of its own, so that its peak memory is its own, and they take turns at calls. Before a cold
call, the weight files are dropped from the page cache. Linux only.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure
from benchmarks.output import MISSING, RESULTS, describe_machine, markdown_table, publish

BLOCKS, WIDTH, HIDDEN, SHARDS = 32, 1024, 8192, 4
HEADER = ("Engine", "Peak memory, MB", "In a later call", "Warm, s", "Of resident", "Cold, s", "Of resident")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def write_checkpoint(folder: Path) -> None:
    """Drawing every weight would take longer than the benchmark, so blocks are one block with its rows rotated."""
    first = Block().state_dict()
    for shard in range(SHARDS):
        numbers = range(shard * BLOCKS // SHARDS, (shard + 1) * BLOCKS // SHARDS)
        weights = {f"blocks.{n}.{name}": weight.roll(n, 0) for n in numbers for name, weight in first.items()}
        safetensors.torch.save_file(weights, folder / f"model-{shard}.safetensors")


def hollow() -> nn.Module:
    with torch.device("meta"):
        return Tower().eval()


def resident(folder: Path) -> nn.Module:
    model = hollow()
    for path in folder.glob("*.safetensors"):
        weights = {name: weight.clone() for name, weight in safetensors.torch.load_file(path).items()}
        model.load_state_dict(weights, strict=False, assign=True)
    return model


def by_blocks(model: nn.Module) -> nn.Module:
    return lw.compile_repeated_blocks(model, fullgraph=True)


def group_offloaded(folder: Path) -> nn.Module:
    from diffusers.hooks import apply_group_offloading

    model, cpu = resident(folder), torch.device("cpu")
    apply_group_offloading(model, cpu, num_blocks_per_group=1, offload_to_disk_path=str(folder / "diffusers"))
    return model


# How each is made, and the resident engine that runs the same kernels.
ENGINES: dict[str, tuple[Callable[[Path], nn.Module], str | None]] = {
    "Resident, eager": (resident, None),
    "diffusers' group offload, eager": (group_offloaded, "Resident, eager"),
    "lw.offload, eager": (lambda folder: lw.offload(hollow(), directory=folder), "Resident, eager"),
    "Resident, compiled": (lambda folder: by_blocks(resident(folder)), None),
    "lw.offload, compiled": (lambda folder: by_blocks(lw.offload(hollow(), directory=folder)), "Resident, compiled"),
    "lw.offload, compiled, no prefetch": (
        lambda folder: by_blocks(lw.offload(hollow(), directory=folder, prefetch=False)),
        "Resident, compiled",
    ),
}

_process: dict[str, Any] = {}


@torch.no_grad()
def start(engine: str, folder: Path, tokens: int) -> Tensor:
    _process["x"] = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(0))
    _process["model"] = ENGINES[engine][0](folder)
    return _process["model"](_process["x"])


@torch.no_grad()
def call() -> float:
    """The prefetch for the next call counts as part of this one."""
    began = time.perf_counter()
    _process["model"](_process["x"])
    for thread in threading.enumerate():
        if thread.name == "lampwork-prefetch":
            thread.join()
    return time.perf_counter() - began


def memory() -> dict[str, int]:
    """All that is resident, pages of files included: at most since the process began, and at most in one more call."""
    peak = measure.highest_resident_bytes()
    measure.peak_bytes(call)
    return {"peak_bytes": peak, "call_peak_bytes": measure.highest_resident_bytes()}


def advise(folder: Path, *, cached: bool) -> float:
    """Reads the files into the page cache, or drops them from it. Returns the seconds that it took."""
    began, buffer = time.perf_counter(), bytearray(1 << 24)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            if cached:
                while file.readinto(buffer):
                    pass
            else:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return time.perf_counter() - began


def trials(folder: Path, tokens: int, rounds: int) -> dict[str, dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for name in ENGINES}
        starts = [pool.apply_async(start, (name, folder, tokens)) for name, pool in pools.items()]
        expected, *others = (started.get() for started in starts)
        assert all(measure.relative_error(result, expected) < measure.TOLERANCE for result in others)
        found: dict[str, dict[str, Any]] = {name: {"warm_seconds": [], "cold_seconds": []} for name in ENGINES}
        for _ in range(rounds):
            for name, pool in pools.items():
                if ENGINES[name][1]:
                    advise(folder / "diffusers" if "diffusers" in name else folder, cached=False)
                    found[name]["cold_seconds"].append(pool.apply(call))
                found[name]["warm_seconds"].append(pool.apply(call))
        return {name: found[name] | pool.apply(memory) for name, pool in pools.items()}


def row(name: str, results: dict[str, dict[str, Any]]) -> list[str]:
    own, baseline = results[name], statistics.median(results[ENGINES[name][1] or name]["warm_seconds"])
    cells = [name, *(f"{own[key] / 1e6:.0f}" for key in ("peak_bytes", "call_peak_bytes"))]
    for seconds in (own["warm_seconds"], own["cold_seconds"]):
        cells += (
            [measure.with_spread(seconds), f"{statistics.median(seconds) / baseline:.2f}"] if seconds else [MISSING] * 2
        )
    return cells


def main(
    tokens: Annotated[int, typer.Option(min=1, help="More make a block's compute longer beside its read.")] = 192,
    rounds: Annotated[int, typer.Option(min=1, help="Of one warm and one cold call.")] = 3,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for results, and for 4.3 GB meanwhile.")
    ] = RESULTS,
) -> None:
    """Measure a model whose weights are on disk. It needs 12 GB of memory."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as name:  # /tmp may be in memory
        write_checkpoint(folder := Path(name))
        size = sum(path.stat().st_size for path in folder.iterdir())
        advise(folder, cached=False)
        read_seconds = advise(folder, cached=True)
        results = trials(folder, tokens, rounds)
    table = markdown_table(HEADER, [row(engine, results) for engine in ENGINES])
    heading = f"{size / 1e6:.0f} MB of weights, which take {read_seconds:.2f} s to read cold; {tokens} tokens."
    data = {"weight_bytes": size, "read_seconds": read_seconds, "tokens": tokens, "engines": results}
    publish(output / "offload", describe_machine("auto", torch.get_num_threads()), f"{heading}\n\n{table}", data)


if __name__ == "__main__":
    typer.run(main)
