"""What `make gpu` measures: replay, offload, attention, decoding and models, beside eager and `torch.compile`.

Nothing is downloaded, so the models have random weights. As a program it runs one part, and prints a line of JSON for
each engine of each case.
"""

import copy
import functools
import itertools
import json
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lampwork as lw
from benchmarks import gpu_models, measure, serving, workloads

BFLOAT16_TOLERANCE = 5e-2
"""Each side rounds to 4e-3 after every layer."""


class Case(NamedTuple):
    name: str
    engines: dict[str, Callable[..., Tensor]]
    """The first is what the others are compared with."""
    inputs: tuple[Tensor, ...]
    amount: tuple[float, str] | None = None
    """What one call gets done, and the unit of that much a second."""
    calls: int = 1
    """How many are made before waiting for the device."""


def replay(device: torch.device, tiny: bool) -> Iterator[Case]:
    model = serving.Tower().to(device).eval()
    if tiny:
        del model.before[1:], model.after[1:]
    ours = functools.partial(lw.compile, model, backend="triton", fullgraph=True, split_ops=[serving.attend])
    engines = {
        "Eager": model,
        "torch.compile, CUDA graphs": torch.compile(model, fullgraph=True, mode="reduce-overhead"),
        "Lampwork": ours(),
        "Lampwork, replayed": ours(replay_sizes=[serving.BATCH]),
        "Lampwork, replayed whole": ours(replay="full", replay_sizes=[serving.BATCH]),
    }
    yield Case("serving", engines, (torch.randn(serving.BATCH, serving.WIDTH, device=device),))


def attention(device: torch.device, tiny: bool) -> Iterator[Case]:
    def torchs(kernel: SDPBackend, is_causal: bool, *heads_last: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            heads_first = (x.transpose(1, 2) for x in heads_last)
            return F.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)

    kernels = {"torch, FlashAttention 2": SDPBackend.FLASH_ATTENTION}
    kernels |= {"torch, cuDNN": SDPBackend.CUDNN_ATTENTION} if device.type == "cuda" else {}
    batch, tokens, heads = (1, 16, 1) if tiny else (4, 4096, 16)
    for dim, is_causal in itertools.product((64, 128), (False, True)):
        inputs = tuple(torch.randn(batch, tokens, heads, dim, dtype=torch.bfloat16, device=device) for _ in range(3))
        engines = {name: functools.partial(torchs, kernel, is_causal) for name, kernel in kernels.items()}
        engines["Lampwork"] = functools.partial(lw.attention, causal=is_causal, backend="triton")
        tera = 4 * batch * heads * tokens**2 * dim / (1 + is_causal) / 1e12
        yield Case(f"dim {dim}" + ", causal" * is_causal, engines, inputs, (tera, "TFLOP/s"), calls=1 if tiny else 10)

    # At a constant rate, the time is proportional to the pairs that are kept.
    tokens, inputs = 4 * tokens, tuple(x.flatten(0, 1)[None] for x in inputs)
    for window in (tokens // 64, tokens // 16, tokens // 4):
        ours = functools.partial(lw.attention, causal=True, window=(max(window - 1, 0), 0), backend="triton")
        tera = 4 * heads * (tokens - window / 2) * window * dim / 1e12
        yield Case(f"window of {window}", {"Lampwork": ours}, inputs, (tera, "TFLOP/s"), calls=1 if tiny else 10)


class _Step(nn.Module):
    """One step of decoding over a static cache, at the same position each time, so that every call is alike."""

    def __init__(self, model: nn.Module, context: int) -> None:
        import transformers

        super().__init__()
        self.model, self.context = model, context
        self.cache = transformers.StaticCache(model.config, max_cache_len=2 * context)
        model(torch.randint(100, (1, context), device=model.device), past_key_values=self.cache)

    def forward(self, token: Tensor) -> Tensor:
        logits = self.model(token, past_key_values=self.cache).logits
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.context)
        return logits


def decoding(device: torch.device, tiny: bool) -> Iterator[Case]:
    import transformers

    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        **workloads.CONFIGURATIONS["meta-llama/Llama-3.2-1B"] | (small if tiny else {})
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    step, tera = _Step(model, 8 if tiny else 128), sum(weight.nbytes for weight in model.parameters()) / 1e12
    engines = {"Eager": step, "Lampwork": lw.compile(step, backend="triton", fullgraph=True)}
    inputs, calls = (torch.ones(1, 1, dtype=torch.int64, device=device),), 1 if tiny else 16
    yield Case("Llama of 1B, 128 tokens of context", engines, inputs, (tera, "TB/s"), calls)
    memory = torch.ones(1 << (10 if tiny else 29), dtype=torch.bfloat16, device=device)
    yield Case("copying memory", {"Eager": torch.clone}, (memory,), (2 * memory.nbytes / 1e12, "TB/s"), calls)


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
        "Offloaded, blocks compiled": lw.compile_repeated_blocks(resting(), _Block, backend="triton"),
    }
    yield Case("offload", engines, (torch.randn(rows, width, device=device),))


CASES = {"serving": replay, "offload": offload, "attention": attention, "decoding": decoding}
PARTS = (*CASES, "models")
"""The longest is last, and gets the time that the others leave."""


def measure_case(case: Case, device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    """An engine that raises has a `failure` in place of its figures, and the others go on."""

    def call(engine: Callable[..., Tensor]) -> Tensor:
        for _ in range(case.calls):
            result = engine(*case.inputs)
        torch.get_device_module(device).synchronize()
        return result

    expected, checked = call(next(iter(case.engines.values()))), {}
    tolerance = BFLOAT16_TOLERANCE if expected.dtype == torch.bfloat16 else measure.TOLERANCE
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
        each = [total / case.calls for total in ms]
        if case.amount:
            facts["rate"] = f"{1e3 * case.amount[0] / statistics.median(each):.3g} {case.amount[1]}"
        yield {"case": case.name, "engine": name, "ms": each, "speedup": speedup, **facts}


@torch.no_grad()
def main(part: str, device: str, tiny: bool = False, rounds: int = 3) -> None:
    torch.backends.cudnn.allow_tf32 = False  # or the tolerance of float32 would not hold
    torch.manual_seed(0)
    if (place := torch.device(device)).type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if part in CASES:
        results = (result for case in CASES[part](place, tiny) for result in measure_case(case, place, rounds))
    else:
        results = gpu_models.measure_models(["tiny"] if tiny else workloads.NAMES, place)
    for result in results:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
