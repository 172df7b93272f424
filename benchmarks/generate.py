"""Greedy text generation through Hugging Face's `generate`, beside eager.

Both use torch's threads, so they share a process and take turns. A rate counts the whole call, prompt included.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor

import lampwork as lw
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The history of glassmaking begins in"
OTHER_PROMPTS = (  # with how many tokens to add
    ("A compiler is a program that", 20),
    ("Once upon a time, in a small village by the sea, there lived an old woman who", 90),
    ("To make bread, first mix the flour and", 10),
)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
CACHES = {"static": "static", "default": None}
HEADER = (
    *("Type", "Cache", "Eager, tokens/s", "Lampwork, tokens/s", "Speed-up", "Tokens equal to eager's"),
    *("First call, s", "Graphs", "Graphs after three more prompts"),
)


def trial(name: str, dtype: str, cache: str, tokens: int, rounds: int) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[dtype]).eval()
    eager, fast = model.forward, lw.compile(model.forward)

    def generate(forward: Callable[..., Any], prompt: str = PROMPT, count: int = tokens) -> tuple[Tensor, float]:
        model.forward, inputs = forward, tokenizer(prompt, return_tensors="pt")
        settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "cache_implementation": CACHES[cache]}
        start = time.perf_counter()
        result = model.generate(**inputs, max_new_tokens=count, **settings)
        return result[0, -count:], time.perf_counter() - start

    (expected, _), (actual, first_call) = generate(eager), generate(fast)
    facts: dict[str, Any] = {"dtype": dtype, "cache": cache, "tokens": tokens, "first_call_seconds": first_call}
    facts.update(graphs=lw.explain(fast).graphs, equal_tokens=int((actual == expected).cumprod(0).sum()))

    rates = [[tokens / generate(forward)[1] for forward in (eager, fast)] for _ in range(rounds)]
    facts["eager_rates"], facts["rates"] = zip(*rates, strict=True)

    for prompt, count in OTHER_PROMPTS:
        generate(fast, prompt, count)
    report = lw.explain(fast)
    obstacles = [*map(str, report.graph_breaks), *report.fallback_ops, *report.notes]
    return facts | {"later_graphs": report.graphs, "obstacles": obstacles}


def row(facts: dict[str, Any]) -> list[str]:
    eager, ours = statistics.median(facts["eager_rates"]), statistics.median(facts["rates"])
    return [
        facts["dtype"],
        facts["cache"],
        f"{eager:.1f}",
        f"{ours:.1f} ({min(facts['rates']):.1f} to {max(facts['rates']):.1f})",
        f"{ours / eager:.2f}",
        f"the first {facts['equal_tokens']} of {facts['tokens']}",
        f"{facts['first_call_seconds']:.0f}",
        str(facts["graphs"]),
        str(facts["later_graphs"]),
    ]


def main(
    model: Annotated[str, typer.Option(help="A causal language model's id or folder.")] = MODEL,
    tokens: Annotated[int, typer.Option(min=2, help="How many to generate.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Timed calls of each engine.")] = 5,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Measure tokens a second. It fails if a float32 token differs from eager's; in bfloat16, rounding breaks ties."""
    trials = []
    for dtype in DTYPES:
        for cache in CACHES:
            with tempfile.TemporaryDirectory() as folder, lw.options(cache_dir=folder):
                trials.append(trial(model, dtype, cache, tokens, rounds))
    table = markdown_table(HEADER, [row(one) for one in trials])
    machine = describe_machine("auto", torch.get_num_threads())
    publish(output / "generate", machine, table, {"model": model, "results": trials})
    for one in trials:
        for obstacle in one["obstacles"]:
            typer.echo(f"{one['dtype']}, {one['cache']} cache: {obstacle}", err=True)
    if any(one["dtype"] == "float32" and one["equal_tokens"] < tokens for one in trials):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
