"""Do models that nothing was tuned for compile whole, agree with eager, and gain alike?

All run in this one process, and a model after the first finds the tuned kernels built. The times are a guide;
`compare` measures with care.
"""

import dataclasses
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

import lampwork as lw
from benchmarks import measure, model_zoo
from benchmarks.output import MISSING, RESULTS, chosen, describe_machine, markdown_table, progress_display, publish

HEADER = ("Model", "Input", "Left to torch", "Relative error", "First call, s", "Eager, ms", "Lampwork, ms", "Speed-up")


@dataclass
class Outcome:
    model: str
    input_shape: tuple[int, ...] = ()
    fallback_ops: dict[str, int] = field(default_factory=dict)
    relative_error: float | None = None
    first_call_seconds: float | None = None
    eager_ms: float | None = None
    compiled_ms: float | None = None
    speedup: float | None = None
    failure: str | None = None

    def cells(self) -> list[str]:
        fallbacks = ", ".join(f"{name} ({count})" for name, count in self.fallback_ops.items())
        figures = [
            (self.relative_error, "{:.1e}"),
            (self.first_call_seconds, "{:.1f}"),
            (self.eager_ms, "{:.1f}"),
            (self.compiled_ms, "{:.1f}"),
            (self.speedup, "{:.2f}x"),
        ]
        return [
            self.model,
            "x".join(map(str, self.input_shape)),
            "failed" if self.failure else fallbacks or "nothing",
            *(MISSING if value is None else form.format(value) for value, form in figures),
        ]


@torch.no_grad()
def check(name: str, timed: bool) -> Outcome:
    model, inputs = model_zoo.load(name)
    expected = model(*inputs)

    start = time.perf_counter()
    fast = lw.compile(model, fullgraph=True)
    actual = fast(*inputs)
    outcome = Outcome(name, tuple(inputs[0].shape), first_call_seconds=time.perf_counter() - start)

    outcome.fallback_ops = dict(Counter(lw.explain(fast).fallback_ops))
    outcome.relative_error = max(measure.relative_error(output, expected) for output in (actual, fast(*inputs)))
    if outcome.relative_error >= measure.TOLERANCE:
        outcome.failure = f"differs from eager: relative error {outcome.relative_error:.1e}"
    elif timed:
        outcome.eager_ms = measure.median_ms(lambda: model(*inputs))
        outcome.compiled_ms = measure.median_ms(lambda: fast(*inputs))
        outcome.speedup = outcome.eager_ms / outcome.compiled_ms
    return outcome


def main(
    models: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(model_zoo.MODELS),
    cpu_target: Annotated[str, typer.Option(help="The instruction set.")] = "auto",
    timed: Annotated[bool, typer.Option("--timed/--untimed", help="Whether to measure the speed-up.")] = True,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Check models against eager. Exits with 1 if one fails to compile or differs."""
    names = chosen(models, model_zoo.MODELS, "--models")
    machine = describe_machine(cpu_target, torch.get_num_threads())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    outcomes = []
    with (
        tempfile.TemporaryDirectory(prefix="lampwork-models-") as cache,
        lw.options(cpu_target=cpu_target, cache_dir=cache),
        progress_display() as progress,
    ):
        task = progress.add_task("", total=len(names))
        for done, name in enumerate(names):
            progress.update(task, description=name, completed=done, refresh=True)
            lw.reset()
            try:
                outcomes.append(check(name, timed))
            except Exception as error:  # one model's failure should not hide the others' results
                traceback.print_exc()
                reason = str(error).strip().partition("\n")[0]
                outcomes.append(Outcome(name, failure=f"{type(error).__name__}: {reason}"))
            progress.console.print(f"{name}: {outcomes[-1].failure or 'agrees'}", markup=False, highlight=False)

    table = markdown_table(HEADER, [outcome.cells() for outcome in outcomes], text_columns=3)
    failures = "\n".join(f"- {outcome.model}: {outcome.failure}" for outcome in outcomes if outcome.failure)
    data = {"results": [dataclasses.asdict(outcome) for outcome in outcomes]}
    publish(output / "models", machine, f"{table}\n\n{failures}".strip(), data)
    if failures:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
