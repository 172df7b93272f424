"""A plain decoding loop against what bandwidth allows."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish
from lampwork.tools.report.ceilings import measure_ceilings

MODEL = "HuggingFaceTB/SmolLM2-135M"
KINDS = ("float32", "bfloat16", "int8", "int4")
HEADER = ("Weights", "Read for a token, MB", "Tokens/s", "Bandwidth allows", "Share", "Over float32")


def decoder(model: nn.Module, tokens: int) -> Callable[[], float]:
    """Returns what decodes greedily from one token, and gives tokens a second."""
    cache = transformers.StaticCache(model.config, tokens)

    def step(token: Tensor) -> Tensor:
        return model(token, past_key_values=cache).logits.argmax(-1)

    step(first := torch.ones(1, 1, dtype=torch.int64))  # gives the cache its memory
    fast = lw.compile(step, fullgraph=True, strict=True)

    def decode() -> float:
        cache.reset()
        token, start = first, time.perf_counter()
        for _ in range(tokens):
            token = fast(token)
        return tokens / (time.perf_counter() - start)

    decode()
    return decode


def bytes_of_a_token(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def row(kind: str, results: dict[str, Any]) -> list[str]:
    found, rate = results[kind], statistics.median(results[kind]["rates"])
    allowed = [bandwidth / found["bytes"] for bandwidth in found["bandwidths"]]
    share = statistics.median(ours / most for ours, most in zip(found["rates"], allowed, strict=True))
    return [
        *(kind, f"{found['bytes'] / 1e6:.0f}", measure.with_spread(found["rates"]), measure.with_spread(allowed)),
        *(f"{share:.0%}", f"{rate / statistics.median(results['float32']['rates']):.2f}x"),
    ]


@torch.inference_mode()
def main(
    model: Annotated[str, typer.Option(help="A causal language model's id or folder.")] = MODEL,
    tokens: Annotated[int, typer.Option(min=2, help="How many to decode.")] = 128,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """The bandwidth is measured again before each round, since it varies on a shared machine."""
    threads, load = torch.get_num_threads(), transformers.AutoModelForCausalLM.from_pretrained
    models = {kind: load(model, dtype=torch.bfloat16 if kind == "bfloat16" else torch.float32).eval() for kind in KINDS}
    decoders = {kind: decoder(lw.quantize(one, kind) if "int" in kind else one, tokens) for kind, one in models.items()}
    results: dict[str, Any] = {
        kind: {"bytes": bytes_of_a_token(one), "rates": [], "bandwidths": []} for kind, one in models.items()
    }
    for _ in range(rounds):
        bandwidth = measure_ceilings("auto", threads).bytes_per_second
        for kind, decode in decoders.items():
            results[kind]["bandwidths"].append(bandwidth)
            results[kind]["rates"].append(decode())
    table = markdown_table(HEADER, [row(kind, results) for kind in KINDS])
    publish(output / "decode", describe_machine("auto", threads), table, {"model": model, **results})


if __name__ == "__main__":
    typer.run(main)
