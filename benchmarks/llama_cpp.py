"""Prompts and decoding through transformers' `generate`, beside llama.cpp at 8 and at 4 bits."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn

import lampwork as lw
from benchmarks import gguf_peer, measure, real_inputs, workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish

MODEL = real_inputs.TOKENIZERS["smollm"]
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, REPLY = 256, 128
HEADER = ("Weights", "Prompt: llama.cpp", "Lampwork", "Gain", "Decoding: llama.cpp", "Lampwork", "Gain")


def generator(model: nn.Module, format: str, prompt: torch.Tensor) -> Callable[[], tuple[float, float]]:
    """Returns what measures both rates as llama-bench does: a prompt by itself, and a reply to next to nothing."""
    model = lw.quantize(copy.deepcopy(model), format)
    model.forward = lw.compile(model.forward)

    def seconds(ids: torch.Tensor, count: int) -> float:
        start = time.perf_counter()
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        return time.perf_counter() - start

    def rates() -> tuple[float, float]:
        return PROMPT / seconds(prompt, 1), REPLY / seconds(prompt[:, :2], REPLY)

    rates(), rates()
    return rates


@torch.inference_mode()
def main(
    llama_bench: Annotated[Path, typer.Option(exists=True, help="llama.cpp's program, built with GGML_NATIVE=ON.")],
    model: Annotated[str, typer.Option(help="A model of Llama's architecture.")] = MODEL,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Rates are tokens a second. Ours count all of `generate`, and llama-bench's leave out choosing a token."""
    floats, threads, rows = workloads.pretrained("AutoModelForCausalLM", model), torch.get_num_threads(), []
    for format, peer in PEERS.items():
        ours = generator(floats, format, real_inputs.passages(model, PROMPT, 1, calibrating=False))
        with tempfile.TemporaryDirectory() as folder:
            gguf_peer.write_gguf(floats, peer, path := Path(folder) / "model.gguf")
            found = [(gguf_peer.rates(llama_bench, path, PROMPT, REPLY, threads), ours()) for _ in range(rounds)]
        rows.append([f"{format}, {peer}"])
        for part in range(2):
            theirs, own = ([one[engine][part] for one in found] for engine in range(2))
            gain = statistics.median(own) / statistics.median(theirs)
            rows[-1] += measure.with_spread(theirs), measure.with_spread(own), f"{gain:.2f}x"
    publish(output / "llama_cpp", describe_machine("auto", threads), markdown_table(HEADER, rows), {"model": model})


if __name__ == "__main__":
    typer.run(main)
