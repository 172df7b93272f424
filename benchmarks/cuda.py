"""`make bench-cuda`: models, replay, attention and offload on a GPU, beside eager and `torch.compile`.

Nothing is downloaded: the models have random weights. `--device cpu --tiny` runs the same code without a GPU.
"""

import copy
import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure, serving, workloads
from benchmarks.output import RESULTS, chosen, markdown_table

HALF_TOLERANCE = 1e-2
"""For float16, whose own rounding is 1e-3."""


class Case(NamedTuple):
    name: str
    engines: dict[str, Callable[..., Tensor]]
    """The first is what the others are compared with."""
    inputs: tuple[Tensor, ...]


def _beside_torch(model: Callable[..., Tensor], batch: int, **options: Any) -> dict[str, Callable[..., Tensor]]:
    ours = functools.partial(lw.compile, model, backend="inductor", fullgraph=True, **options)
    return {
        "Eager": model,
        "torch.compile": torch.compile(model, fullgraph=True),
        "torch.compile, CUDA graphs": torch.compile(model, fullgraph=True, mode="reduce-overhead"),
        "Lampwork": ours(),
        "Lampwork, replayed": ours(replay_sizes=[batch]),
    }


def models(device: torch.device, tiny: bool) -> Iterator[Case]:
    import transformers

    sizes = {"num_hidden_layers": 6, "hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(**sizes | ({"num_hidden_layers": 0} if tiny else {}))
    encoder = workloads.FirstOutput(transformers.BertModel(config), "input_ids", "attention_mask")
    found = {"minilm": (encoder, workloads.tokens(1, 16))} | ({} if tiny else {"dit": workloads.load("dit")})
    for name, (model, inputs) in found.items():
        yield Case(name, _beside_torch(model.to(device), len(inputs[0])), tuple(x.to(device) for x in inputs))


def replay(device: torch.device, tiny: bool) -> Iterator[Case]:
    model = serving.Tower().to(device).eval()
    if tiny:
        del model.before[1:], model.after[1:]
    split = {"split_ops": [serving.attend]}
    engines = _beside_torch(model, serving.BATCH, **split)
    engines["Lampwork, replayed whole"] = lw.compile(
        model, backend="inductor", fullgraph=True, replay="full", replay_sizes=[serving.BATCH], **split
    )
    yield Case("serving", engines, (torch.randn(serving.BATCH, serving.WIDTH, device=device),))


def attention(device: torch.device, tiny: bool) -> Iterator[Case]:
    def plain(*heads_last: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in heads_last), is_causal=True).transpose(1, 2)

    def ours(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return lw.attention(query, key, value, causal=True)

    engines = {
        "Eager": plain,
        "torch.compile": torch.compile(plain, dynamic=False),
        "lw.attention": ours,
        "lw.attention, compiled": lw.compile(ours, backend="inductor", dynamic=False),
    }
    for tokens in (16,) if tiny else (512, 4096):
        inputs = torch.randn(3, 2, tokens, 16, 64, dtype=torch.float16, device=device)
        yield Case(f"attention, {tokens} tokens, float16", engines, tuple(x.clone() for x in inputs))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x)))


def offload(device: torch.device, tiny: bool) -> Iterator[Case]:
    depth, width, rows = (2, 16, 4) if tiny else (8, 2048, 4096)
    model = nn.Sequential(*(_Block(width) for _ in range(depth))).eval()

    def resting(**options: Any) -> nn.Module:
        return lw.offload(copy.deepcopy(model), onload_device=device, **options)

    resident = copy.deepcopy(model).to(device)
    engines = {
        "Eager": resident,
        "torch.compile": torch.compile(resident),
        "Offloaded, no prefetch": resting(prefetch=False),
        "Offloaded": resting(),
        "Offloaded, blocks compiled": lw.compile_repeated_blocks(resting(), _Block, backend="inductor"),
    }
    yield Case("offload", engines, (torch.randn(rows, width, device=device),))


PARTS = {"models": models, "serving": replay, "attention": attention, "offload": offload}


def measure_case(case: Case, device: torch.device, rounds: int) -> list[dict[str, Any]]:
    def call(engine: Callable[..., Tensor]) -> Tensor:
        result = engine(*case.inputs)
        torch.get_device_module(device).synchronize()
        return result

    results, expected = [], call(next(iter(case.engines.values())))
    tolerance = HALF_TOLERANCE if expected.dtype == torch.float16 else measure.TOLERANCE
    for name, engine in case.engines.items():
        start = time.perf_counter()
        call(engine)
        first = time.perf_counter() - start
        error = max(measure.relative_error(call(engine), expected) for _ in range(3))  # recorded, and then replayed
        results.append({"case": case.name, "engine": name, "first_s": first, "error": error, "ok": error < tolerance})
    times = measure.in_turns([functools.partial(call, engine) for engine in case.engines.values()], rounds)
    eager = statistics.median(times[0])
    return [one | {"ms": ms, "speedup": eager / statistics.median(ms)} for one, ms in zip(results, times, strict=True)]


def as_table(results: list[dict[str, Any]]) -> str:
    def row(one: dict[str, Any]) -> list[str]:
        error = f"{one['error']:.0e}" + ("" if one["ok"] else " WRONG")
        numbers = measure.with_spread(one["ms"]), f"{one['speedup']:.2f}x", f"{one['first_s']:.1f}", error
        return [one["case"], one["engine"], *numbers]

    header = ["Case", "Engine", "Call, ms", "Against eager", "First call, s", "Error"]
    return markdown_table(header, list(map(row, results)), text_columns=2)


@torch.no_grad()
def main(
    parts: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(PARTS),
    device: Annotated[str, typer.Option(help="`cpu` only checks that the benchmark runs.")] = "cuda",
    tiny: Annotated[bool, typer.Option(help="Shrink every case.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of at least ten timed calls.")] = 3,
    minutes: Annotated[float, typer.Option(min=0, help="No case is started after this long.")] = 7,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Measure Lampwork on a GPU. The engines of a case share Inductor's cache, so later ones start sooner."""
    names, place = chosen(parts, PARTS, "--parts"), torch.device(device)
    if place.type == "cuda" and not torch.cuda.is_available():
        typer.echo(f"bench-cuda needs a GPU, and torch {torch.__version__} sees none", err=True)
        raise typer.Exit(2)
    if place.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # or the tolerance of float32 would not hold
    torch.manual_seed(0)
    deadline, results, skipped = time.monotonic() + 60 * minutes, [], []
    for case in (case for name in names for case in PARTS[name](place, tiny)):
        if time.monotonic() > deadline:
            skipped.append(case.name)
        else:
            typer.echo(f"Measuring {case.name}", err=True)
            results += measure_case(case, place, rounds)

    hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else "The CPU, not a GPU"
    text = f"{hardware}, torch {torch.__version__}, Lampwork {lw.__version__}.\n\n{as_table(results)}\n"
    text += f"\nLeft out after {minutes:g} minutes: {'; '.join(skipped)}.\n" if skipped else ""
    output.mkdir(parents=True, exist_ok=True)
    (output / "cuda.md").write_text(text, "utf-8")
    finite = json.loads(json.dumps({"hardware": hardware, "results": results}), parse_constant=lambda _: None)
    (output / "cuda.json").write_text(json.dumps(finite, indent=2) + "\n")
    typer.echo(text)
    if not all(one["ok"] for one in results):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
