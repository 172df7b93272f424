"""Fine-tunes DistilBERT eagerly and as one compiled step, from one seed, and compares the two curves of loss."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

import lampwork as lw
from benchmarks import real_inputs, workloads
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish

MODEL, BATCH, LENGTH, READINGS = "distilbert/distilbert-base-uncased", 4, 32, 5


def batches(steps: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The task is to tell which of two books a passage is from."""
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    books = [tokenizer(real_inputs.text(which)[:200_000], verbose=False).input_ids for which in (False, True)]
    labels = [draw.randrange(2) for _ in range(steps * BATCH)]
    passages = [
        books[label][(start := draw.randrange(len(books[label]) - LENGTH)) : start + LENGTH] for label in labels
    ]
    return list(zip(torch.tensor(passages).split(BATCH), torch.tensor(labels).split(BATCH), strict=True))


def train(compile: Callable[..., Any], data: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[list[float], float]:
    """Returns the losses, and the median milliseconds of a step."""
    torch.manual_seed(0)
    model = workloads.pretrained("AutoModelForSequenceClassification", MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-6, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(data) // 10, len(data))

    @compile
    def step(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    losses, seconds = [], []
    for batch in data:
        start = time.perf_counter()
        losses.append(step(*batch).item())
        seconds.append(time.perf_counter() - start)
        schedule.step()
    return losses, 1e3 * statistics.median(seconds)


def main(
    steps: Annotated[int, typer.Option(min=READINGS)] = 200,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    data = batches(steps)
    (eager, eager_ms), (ours, our_ms) = (train(one, data) for one in (lambda step: step, lw.compile(strict=True)))
    rows = []
    for first in range(0, steps, span := steps // READINGS):
        pair = eager[first : first + span], ours[first : first + span]
        apart = max(abs(one - other) for one, other in zip(*pair, strict=True))
        rows.append(
            [f"{first + 1} to {first + span}", *(f"{statistics.mean(one):.5f}" for one in pair), f"{apart:.0e}"]
        )
    rows.append(["A step, ms", f"{eager_ms:.0f}", f"{our_ms:.0f}", ""])
    table = markdown_table(("Steps", "Eager's mean loss", "Lampwork's", "Largest difference"), rows)
    publish(
        output / "fine_tune",
        describe_machine("auto", torch.get_num_threads()),
        table,
        {"eager": eager, "lampwork": ours},
    )


if __name__ == "__main__":
    typer.run(main)
