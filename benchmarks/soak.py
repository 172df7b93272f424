"""Many requests from many clients, some of which leave: checks each reply, and watches the server's memory."""

import contextlib
import itertools
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import openai
import typer

import lampwork as lw
from benchmarks import real_inputs
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish
from lampwork.support.cores import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, SHARE_THAT_LEAVES, READINGS = 200, 0.15, 5


@contextlib.contextmanager
def serving(package: str) -> Iterator[tuple[str, int]]:
    """Yields the server's address and its process's id."""
    command = [sys.executable, "-m", "lampwork", "serve", package, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


def resident_megabytes(process: int) -> str:
    (kibibytes,) = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return f"{int(kibibytes) * 1024 / 1e6:.0f}"


def questions(draw: random.Random) -> Iterator[dict[str, Any]]:
    text = real_inputs.text(False)
    for seed in range(QUESTIONS):
        passage = text[(start := draw.randrange(len(text) - 200)) : start + draw.randrange(20, 200)]
        messages = [{"role": "user", "content": f"Say this more simply: {passage}"}]
        yield {"messages": messages, "max_tokens": draw.randrange(4, 24), "temperature": seed % 2 * 0.8, "seed": seed}


def main(
    model: Annotated[str, typer.Option(help="A chat model's id or folder.")] = MODEL,
    requests: Annotated[int, typer.Option(min=READINGS)] = 1000,
    clients: Annotated[int, typer.Option(min=1)] = 32,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """The model is in int8. The right reply is the one that a request gets alone, with no speculation."""
    chat, draw = lw.generator(model, quantize="int8"), random.Random(0)
    asked = list(questions(draw))
    alone = [
        chat.generate(
            one["messages"],
            max_new_tokens=one["max_tokens"],
            temperature=one["temperature"],
            seed=one["seed"],
            speculate=False,
        ).text
        for one in asked
    ]
    plan = [(draw.randrange(QUESTIONS), draw.random() < SHARE_THAT_LEAVES) for _ in range(requests)]
    with tempfile.TemporaryDirectory() as folder, serving(chat.export(Path(folder, "chat.lwp"))) as (address, process):
        client = openai.OpenAI(base_url=address, api_key="none", max_retries=0)

        def ask(number: int, leaves: bool) -> tuple[bool, str]:
            with client.chat.completions.create(model="any", stream=True, **asked[number]) as chunks:
                text = "".join(one.choices[0].delta.content for one in itertools.islice(chunks, 2 if leaves else None))
            return alone[number].startswith(text) if leaves else alone[number] == text, resident_megabytes(process)

        with ThreadPoolExecutor(clients) as pool:
            verdicts, memory = zip(*pool.map(ask, *zip(*plan, strict=True)), strict=True)
    ends = [requests * (n + 1) // READINGS for n in range(READINGS)]
    rows = [
        [str(end), str(sum(leaves for _, leaves in plan[:end])), str(verdicts[:end].count(False)), memory[end - 1]]
        for end in ends
    ]
    table = markdown_table(("Requests", "Left early", "Wrong", "The server's memory, MB"), rows, text_columns=0)
    publish(output / "soak", describe_machine("auto", usable_cores()), table, {"model": model, "clients": clients})
    raise typer.Exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    typer.run(main)
