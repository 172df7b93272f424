"""A plain decoding loop against what bandwidth allows, and what int8 does to the answers."""

import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import transformers
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import gguf_peer, measure, workloads
from benchmarks.output import MISSING, RESULTS, describe_machine, markdown_table, publish
from lampwork.tools.report.ceilings import measure_ceilings

MODEL = "HuggingFaceTB/SmolLM2-135M"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = Path(__file__).with_name("opticks.txt")
"""The end of Isaac Newton's Opticks (1730), which is in the public domain, from Project Gutenberg's edition."""
KINDS = {"float32": (torch.float32, None), "bfloat16": (torch.bfloat16, None), "int8": (torch.float32, "int8")}
INT8_BYTES = 1 + 2 / 32
WINDOW = 512
HEADER = ("Weights", "Read for a token, MB", "Tokens/s", "Bandwidth allows", "Share", "Over float32", "llama.cpp")


def decoder(model: nn.Module, tokens: int, quantize: str | None) -> Callable[[], float]:
    """Returns what decodes greedily from one token, and gives tokens a second."""
    cache = transformers.StaticCache(model.config, tokens)

    def step(token: Tensor) -> Tensor:
        return model(token, past_key_values=cache).logits.argmax(-1)

    step(first := torch.ones(1, 1, dtype=torch.int64))  # gives the cache its memory
    fast = lw.compile(step, fullgraph=True, strict=True, quantize=quantize)

    def decode() -> float:
        cache.reset()
        token, start = first, time.perf_counter()
        for _ in range(tokens):
            token = fast(token)
        return tokens / (time.perf_counter() - start)

    decode()
    return decode


def bytes_of_a_token(model: nn.Module, quantize: str | None) -> float:
    weights = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)]
    return sum(weight.numel() * (INT8_BYTES if quantize else weight.itemsize) for weight in weights)


def perplexity(forward: Callable[..., Any], ids: Tensor) -> float:
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW)
    losses = [F.cross_entropy(forward(one, use_cache=False).logits[0, :-1], one[0, 1:]) for one in windows]
    return math.exp(statistics.fmean(losses))


def quality(name: str, model: nn.Module) -> dict[str, float]:
    text = " ".join(TEXT.read_text("utf-8").split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    encoder, tokenizer = workloads.pretrained("AutoModel", ENCODER), transformers.AutoTokenizer.from_pretrained(ENCODER)
    sentences = tokenizer(text.split(". "), padding=True, truncation=True, max_length=128, return_tensors="pt")
    embeddings = [
        (forward(**sentences).last_hidden_state * sentences.attention_mask[..., None]).sum(1)
        for forward in (encoder, lw.compile(encoder, quantize="int8"))
    ]
    return {
        "tokens": len(ids) // WINDOW * WINDOW,
        "perplexity": perplexity(model, ids),
        "int8_perplexity": perplexity(lw.compile(model, quantize="int8"), ids),
        "sentences": len(embeddings[0]),
        "least_cosine": float(F.cosine_similarity(*embeddings).min()),
    }


def row(kind: str, results: dict[str, Any]) -> list[str]:
    found, rate = results[kind], statistics.median(results[kind]["rates"])
    allowed = [bandwidth / found["bytes"] for bandwidth in found["bandwidths"]]
    share = statistics.median(ours / most for ours, most in zip(found["rates"], allowed, strict=True))
    return [
        *(kind, f"{found['bytes'] / 1e6:.0f}", measure.with_spread(found["rates"]), measure.with_spread(allowed)),
        *(f"{share:.0%}", f"{rate / statistics.median(results['float32']['rates']):.2f}x"),
        measure.with_spread(found["peer"]) if "peer" in found else MISSING,
    ]


@torch.inference_mode()
def main(
    model: Annotated[str, typer.Option(help="A causal language model's id or folder.")] = MODEL,
    tokens: Annotated[int, typer.Option(min=2, help="How many to decode.")] = 128,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    llama_bench: Annotated[Path | None, typer.Option(exists=True, help="llama.cpp's program, to compare with.")] = None,
    with_quality: Annotated[bool, typer.Option("--quality/--no-quality")] = True,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """The bandwidth is measured again before each round, since it varies on a shared machine."""
    threads, load = torch.get_num_threads(), transformers.AutoModelForCausalLM.from_pretrained
    models = {dtype: load(model, dtype=dtype).eval() for dtype in (torch.float32, torch.bfloat16)}
    decoders = {kind: decoder(models[dtype], tokens, quantize) for kind, (dtype, quantize) in KINDS.items()}
    results: dict[str, Any] = {
        kind: {"bytes": bytes_of_a_token(models[dtype], quantize), "rates": [], "bandwidths": []}
        for kind, (dtype, quantize) in KINDS.items()
    }
    for _ in range(rounds):
        bandwidth = measure_ceilings("auto", threads).bytes_per_second
        for kind, decode in decoders.items():
            results[kind]["bandwidths"].append(bandwidth)
            results[kind]["rates"].append(decode())
    for kind in KINDS if llama_bench else ():
        peer = gguf_peer.tokens_per_second(llama_bench, models[torch.float32], kind, tokens, threads, rounds)
        results[kind]["peer"] = peer

    text, facts = markdown_table(HEADER, [row(kind, results) for kind in KINDS]), {}
    if with_quality:
        facts = quality(model, models[torch.float32])
        text += (
            "\n\nPerplexity over {tokens} tokens: {perplexity:.3f} in float32, and {int8_perplexity:.3f} with int8. "
            "The least cosine of MiniLM's embeddings of {sentences} sentences with int8's: {least_cosine:.5f}."
        ).format(**facts)
    publish(output / "decode", describe_machine("auto", threads), text, {"model": model, **results, **facts})


if __name__ == "__main__":
    typer.run(main)
