"""What `make gpu` measures: models, replay, attention and offload, beside eager and `torch.compile`.

Nothing is downloaded, so the models have random weights. As a program it runs one part, and prints a line of JSON for
each engine of each case.
"""

import copy
import functools
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure, serving, workloads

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
    for name in ("minilm",) if tiny else ("minilm", "dit"):
        model, inputs = (encoder, workloads.tokens(1, 16)) if name == "minilm" else workloads.load(name)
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


PARTS = {"serving": replay, "attention": attention, "offload": offload, "models": models}
"""The longest is last, and gets the time that the others leave."""


def measure_case(case: Case, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """An engine that raises has a `failure` in place of its figures, and the others go on."""

    def call(engine: Callable[..., Tensor]) -> Tensor:
        result = engine(*case.inputs)
        torch.get_device_module(device).synchronize()
        return result

    expected, checked = call(next(iter(case.engines.values()))), {}
    tolerance = HALF_TOLERANCE if expected.dtype == torch.float16 else measure.TOLERANCE
    for name, engine in case.engines.items():
        start = time.perf_counter()
        try:
            call(engine)
            first = time.perf_counter() - start
            error = max(measure.relative_error(call(engine), expected) for _ in range(3))  # recorded, then replayed
        except Exception:
            yield {"case": case.name, "engine": name, "ok": False, "failure": traceback.format_exc()}
        else:
            checked[name] = {"first_s": first, "error": error, "ok": error < tolerance}
    times = measure.in_turns([functools.partial(call, case.engines[name]) for name in checked], rounds)
    for (name, facts), ms in zip(checked.items(), times, strict=True):
        speedup = statistics.median(times[0]) / statistics.median(ms)
        yield {"case": case.name, "engine": name, "ms": ms, "speedup": speedup, **facts}


@torch.no_grad()
def main(part: str, device: str, tiny: bool = False, rounds: int = 3) -> None:
    torch.backends.cudnn.allow_tf32 = False  # or the tolerance of float32 would not hold
    torch.manual_seed(0)
    for case in PARTS[part](torch.device(device), tiny):
        for result in measure_case(case, torch.device(device), rounds):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
