"""What a call costs when its pieces are tiny, replayed and not, beside Inductor.

All engines use torch's threads, so they share a process and take turns.
"""

import functools
import statistics
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import lampwork as lw
from benchmarks import measure
from benchmarks.output import RESULTS, describe_machine, markdown_table, publish

LAYERS, WIDTH, BATCH = 30, 32, 2


@torch.library.custom_op("benchmark::attend", mutates_args=("out",))
def attend(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before, self.after = (nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for before, after in zip(self.before, self.after, strict=True):
            mixed = torch.empty_like(x)
            attend(before(F.layer_norm(x, (WIDTH,))), mixed)
            x = x + after(mixed).tanh()
        return x


@torch.inference_mode()
def main(
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of at least ten timed calls.")] = 5,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Measure a call of a 30-layer model with a custom operator in each layer."""
    model, x = Tower().eval(), torch.randn(BATCH, WIDTH)
    split = functools.partial(lw.compile, model, fullgraph=True, dynamic={"x": 0}, split_ops=[attend])
    engines = {
        "Eager": model,
        "Inductor": torch.compile(model, fullgraph=True),
        "Lampwork, split": split(),
        "Lampwork, split and replayed": split(replay_sizes=[BATCH]),
    }
    for engine in engines.values():
        lw.warmup(engine, [(x,)])
        assert measure.relative_error(engine(x), model(x)) < measure.TOLERANCE
    calls = {name: functools.partial(engine, x) for name, engine in engines.items()}
    out = x.clone()
    calls["The operator's calls alone"] = lambda: [attend(x, out) for _ in range(LAYERS)]
    times = dict(zip(calls, measure.in_turns(list(calls.values()), rounds), strict=True))
    rows = [
        [name, measure.with_spread(ms), f"{statistics.median(ms) / statistics.median(times['Inductor']):.2f}"]
        for name, ms in times.items()
    ]
    table = markdown_table(["Engine", "Call, ms", "Of Inductor's"], rows)
    publish(output / "serving", describe_machine("auto", torch.get_num_threads()), table, {"ms": times})


if __name__ == "__main__":
    typer.run(main)
