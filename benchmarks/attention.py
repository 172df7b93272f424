"""Eager `lw.attention` beside torch's, the cost of its patterns, and its memory.

Both use torch's threads, so they share a process and take turns. They are given the same memory, with the heads first
or with the tokens first.
"""

import functools
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import lampwork as lw
from benchmarks import measure
from benchmarks.output import MISSING, RESULTS, describe_machine, markdown_table, publish

SHAPES = [  # batch, heads, dim, queries, keys, causal
    (1, 1, 128, 128, 13568, False),
    (3, 1, 32, 77, 8504, False),
    (1, 12, 64, 1024, 1024, False),
    (1, 12, 64, 1024, 1024, True),
    (1, 9, 64, 1, 4096, False),
]
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens": lambda x: x,
}
SPEED_HEADER = [
    *("Batch, heads, dim, queries, keys", "First in memory"),
    *("Torch, ms", "Lampwork, ms", "Gain", "With backward: torch, ms", "Lampwork, ms", "Gain"),
]
HEADS, DIM, TOKENS, SIDE = 4, 64, 4096, 64
PATTERNS: dict[str, tuple[float, Callable[..., Tensor]]] = {  # the pairs that each keeps, for one query
    "full": (TOKENS, lw.attention),
    "causal": ((TOKENS + 1) / 2, functools.partial(lw.attention, causal=True)),
    **{
        f"causal window of {keys}": (
            keys * (1 - (keys - 1) / 2 / TOKENS),
            functools.partial(lw.attention, causal=True, window=(keys - 1, 0)),
        )
        for keys in (1024, 256, 64)
    },
    **{
        f"packed, {TOKENS // length} of {length}": (
            length,
            functools.partial(lw.attention, varlen=lw.Varlen.from_lengths([length] * (TOKENS // length))),
        )
        for length in (1024, 256, 64)
    },
    **{
        f"neighbourhood of {window}x{window}": (
            window**2,
            lambda *tensors, window=window: lw.neighborhood_attention(
                *(x.unflatten(1, (SIDE, SIDE)) for x in tensors), window=window
            ),
        )
        for window in (33, 15, 7)
    },
}


def passes(function: Callable[..., Tensor], tensors: list[Tensor]) -> dict[str, Callable[[], Any]]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    grad = torch.ones_like(function(*tensors))
    return {
        "forward": lambda: [function(*tensors)],
        "forward and backward": lambda: torch.autograd.grad(function(*leaves), leaves, grad),
    }


def beside_torch(rounds: int) -> list[list[str]]:
    rows, ratios = [], {}
    for (batch, heads, dim, queries, keys, causal), layout in itertools.product(SHAPES, LAYOUTS):
        tensors = [LAYOUTS[layout](torch.randn(batch, tokens, heads, dim)) for tokens in (queries, keys, keys)]
        ours = passes(functools.partial(lw.attention, causal=causal), tensors)
        theirs = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
        torchs = passes(theirs, [x.transpose(1, 2) for x in tensors])
        row = [f"{batch}, {heads}, {dim}, {queries}, {keys}{', causal' * causal}", layout]
        for name in ours:
            for got, wanted in zip(ours[name](), torchs[name](), strict=True):
                assert measure.relative_error(got.transpose(1, 2), wanted) < measure.TOLERANCE
            times = measure.in_turns([torchs[name], ours[name]], rounds)
            ratios.setdefault((layout, name), []).append(statistics.median(times[0]) / statistics.median(times[1]))
            row += [*map(measure.with_spread, times), f"{ratios[layout, name][-1]:.2f}x"]
        rows.append(row)
    for layout in LAYOUTS:
        means = (f"{statistics.geometric_mean(each):.2f}x" for (own, _), each in ratios.items() if own == layout)
        rows.append(["Mean", layout, *(cell for mean in means for cell in ("", "", mean))])
    return rows


def by_pattern(rounds: int) -> list[list[str]]:
    tensors = [torch.randn(1, TOKENS, HEADS, DIM) for _ in range(3)]
    rows, full = [], []
    for name, (keys, function) in PATTERNS.items():
        times = [statistics.median(each) for each in measure.in_turns(list(passes(function, tensors).values()), rounds)]
        full = full or times
        shares = (f"{ms / whole:.1%}" for ms, whole in zip(times, full, strict=True))
        rows.append([name, f"{keys / TOKENS:.1%}", *shares])
    return rows


def by_length() -> list[list[str]]:
    rows = []
    for tokens in (3200, 32_000):
        tensors = [torch.randn(1, tokens, 1, DIM) for _ in range(3)]
        calls = passes(functools.partial(lw.attention, causal=True), tensors).values()
        peaks = [measure.peak_bytes(call) for call in calls]
        rows.append([str(tokens), *(MISSING if peak is None else f"{peak / 1e6:.1f}" for peak in peaks)])
    return rows


def main(
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of at least ten timed calls.")] = 3,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Measure attention."""
    tables = {
        "speed": (SPEED_HEADER, beside_torch(rounds)),
        "patterns": (["Pattern", "Pairs kept", "Time, forward", "With backward"], by_pattern(rounds)),
        "memory": (["Tokens", "Peak, forward, MB", "With backward, MB"], by_length()),
    }
    markdown = "\n\n".join(markdown_table(*table, 1 + (name == "speed")) for name, table in tables.items())
    publish(output / "attention", describe_machine("auto", torch.get_num_threads()), markdown, tables)


if __name__ == "__main__":
    typer.run(main)
