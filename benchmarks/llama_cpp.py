"""Generation beside llama.cpp, at 8 and at 4 bits: prompts, decoding, several clients, and a package's start."""

import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import openai
import torch
import transformers
import typer
from torch import nn

import lampwork as lw
from benchmarks import gguf_peer, measure, real_inputs, workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish
from benchmarks.soak import serving
from lampwork.packaging.container import Container
from lampwork.tools.report.ceilings import measure_ceilings

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct,HuggingFaceTB/SmolLM2-360M-Instruct"
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, REPLY, CONTEXT, CLIENTS, QUESTION = 256, 64, 2000, 8, 32
TASKS = {
    "prompt": "A prompt",
    "decode": "Decoding",
    "long": f"Decoding after {CONTEXT:,}",
    "clients": f"{CLIENTS} clients",
    "library prompt": "A prompt, in transformers",
    "library decode": "Decoding, in transformers",
}
HEADER = ("Model", "Task", "llama.cpp", "Lampwork", "Gain", "Of the bandwidth")
FIRST_TOKEN = "import sys, lampwork; next(lampwork.load(sys.argv[1]).stream([{'role': 'user', 'content': 'Hello'}]))"


class Prompts:
    """Real text. Each prompt begins with a token of its own, so that no engine has any of it cached."""

    def __init__(self, name: str) -> None:
        self._text = real_inputs.passages(name, CONTEXT, 1, calibrating=False)[0].tolist()
        self._firsts = itertools.count(1000)

    def __call__(self, length: int) -> list[int]:
        start = random.randrange(len(self._text) - length + 2)
        return [next(self._firsts), *self._text[start : start + length - 1]]


def prompt_rate(chat: lw.Generator, prompt: list[int]) -> float:
    start = time.perf_counter()
    chat.generate(prompt, max_new_tokens=1)
    return len(prompt) / (time.perf_counter() - start)


def decoding_rate(chat: lw.Generator, prompt: list[int]) -> float:
    """With the prompt in the cache, and no speculation. A reply that ends early is followed by another."""
    chat.generate(prompt, max_new_tokens=1)
    start, made = time.perf_counter(), 0
    while made < REPLY:
        made += len(chat.generate(prompt, max_new_tokens=REPLY - made, temperature=0, speculate=False).tokens)
    return REPLY / (time.perf_counter() - start)


@torch.inference_mode()
def library_rate(model: nn.Module, prompt: list[int], reply: int) -> float:
    """Through transformers' own `generate`. It counts the tokens of the prompt or of the reply, whichever is longer."""
    ids, settings = torch.tensor([prompt]), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    seconds = seconds_of(lambda: model.generate(ids, attention_mask=ids >= 0, max_new_tokens=reply, **settings))
    return max(len(prompt), reply) / seconds


def clients_rate(address: str, prompts: Prompts, end_token: int) -> float:
    def ask(prompt: list[int]) -> int:
        settings: dict[str, Any] = {"max_tokens": REPLY, "temperature": 0, "logit_bias": {str(end_token): -100}}
        return client.completions.create(model="any", prompt=prompt, **settings).usage.completion_tokens

    with openai.OpenAI(base_url=address, api_key="none") as client, ThreadPoolExecutor(CLIENTS) as pool:
        asked, start = [prompts(QUESTION) for _ in range(CLIENTS)], time.perf_counter()
        return sum(pool.map(ask, asked)) / (time.perf_counter() - start)


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compare(name: str, format: str, programs: Path, folder: Path, rounds: int) -> dict[str, list[float]]:
    model, tokenizer = (
        workloads.pretrained("AutoModelForCausalLM", name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    gguf_peer.write_gguf(model, tokenizer, PEERS[format], gguf := folder / "model.gguf")
    package = lw.generator(model, tokenizer, quantize=format).export(folder / "model.lwp")
    chat, prompts, threads = lw.load(package), Prompts(name), torch.get_num_threads()
    with Container.open(Path(package)) as opened:
        weights, config = len(opened.map_weights()), model.config
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    found, long = defaultdict[str, list[float]](list), prompts(CONTEXT)
    decoding_rate(chat, long)
    compiled = lw.compile(lw.quantize(model, format))
    in_library = {"prompt": (PROMPT, 1), "decode": (2, REPLY)}
    for length, reply in [*in_library.values()] * 2:
        library_rate(compiled, prompts(length), reply)
    with gguf_peer.server(programs, gguf, threads, CLIENTS) as theirs, serving(package) as (ours, _):
        for _ in range(rounds):
            found["their prompt"].append(gguf_peer.rate(programs, gguf, threads, prompt=PROMPT))
            found["our prompt"].append(prompt_rate(chat, prompts(PROMPT)))
            for task, prompt in (("decode", prompts(8)), ("long", long)):
                found[f"their {task}"].append(gguf_peer.rate(programs, gguf, threads, reply=REPLY, context=len(prompt)))
                bandwidth = measure_ceilings("auto", threads).bytes_per_second
                found[f"our {task}"].append(rate := decoding_rate(chat, prompt))
                found[f"share {task}"].append(rate * (weights + token_bytes * (len(prompt) + REPLY / 2)) / bandwidth)
            for task, (length, reply) in in_library.items():
                found[f"our library {task}"].append(library_rate(compiled, prompts(length), reply))
            found["their clients"].append(clients_rate(theirs, prompts, tokenizer.eos_token_id))
            found["our clients"].append(clients_rate(ours, prompts, tokenizer.eos_token_id))
            found["start"].append(
                seconds_of(lambda: subprocess.run([sys.executable, "-c", FIRST_TOKEN, package], check=True))
            )
    return found | {"bytes": [Path(package).stat().st_size]}


def rows_of(label: str, found: dict[str, list[float]]) -> list[list[str]]:
    rows = []
    for task, title in TASKS.items():
        theirs, ours, shares = found[f"their {task.split()[-1]}"], found[f"our {task}"], found.get(f"share {task}")
        gain = f"{statistics.median(ours) / statistics.median(theirs):.2f}x"
        rates = measure.with_spread(theirs), measure.with_spread(ours)
        rows.append(["" if rows else label, title, *rates, gain, f"{statistics.median(shares):.0%}" if shares else ""])
    return rows


def main(
    llama_bench: Annotated[Path, typer.Option(exists=True, help="Built with GGML_NATIVE=ON, beside llama-server.")],
    models: Annotated[str, typer.Option(help="Comma-separated, of Llama's architecture.")] = MODELS,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Rates are tokens a second. Ours count all of `generate`, and llama-bench's leave out choosing a token."""
    results = {}
    for name, format in itertools.product(models.split(","), PEERS):
        with tempfile.TemporaryDirectory() as folder:
            label = f"{Path(name).name.removesuffix('-Instruct')}, {format}"
            results[label] = compare(name, format, llama_bench.parent, Path(folder), rounds)
    rates = markdown_table(HEADER, [row for item in results.items() for row in rows_of(*item)], text_columns=2)
    starts = [
        [label, f"{one['bytes'][0] / 1e6:.0f}", measure.with_spread(one["start"])] for label, one in results.items()
    ]
    tables = f"{rates}\n\n{markdown_table(('Package', 'MB', 'A new process to its first token, s'), starts)}"
    publish(output / "llama_cpp", describe_machine("auto", torch.get_num_threads()), tables, {"results": results})


if __name__ == "__main__":
    typer.run(main)
