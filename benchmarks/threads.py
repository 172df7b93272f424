"""What more threads gain, and what is left with more threads than cores or with two processes.

These are means rather than medians, since a collapse of throughput may be a few long stalls.
"""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor

import lampwork as lw
from benchmarks import measure, workloads
from benchmarks.output import RESULTS, chosen, describe_machine, markdown_table, progress_display, publish
from lampwork.runtime.library import thread_limit
from lampwork.support.cores import most_threads, usable_cores

WORKLOADS = ("minilm", "bert", "resnet", "dit", "unet")
SECONDS = 0.5
LEAST_CALLS = 3


class Setting(NamedTuple):
    threads: int
    processes: int = 1
    is_limited: bool = True
    """Without the limit, a call takes all of its threads, as where something unseen withholds the cores."""


SETTINGS = {
    "1 thread": Setting(1),
    **{f"{threads} threads": Setting(threads) for threads in (2, 3, 8, 64)},
    **{f"{threads} threads, not limited to the cores": Setting(threads, is_limited=False) for threads in (8, 64)},
    "Two processes, each on every core": Setting(usable_cores(), processes=2),
}

# ---- In each child


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def compiled(name: str) -> tuple[Callable[[], Tensor], Tensor]:
    """A call, and eager's answer."""
    torch.set_num_threads(usable_cores())
    model, inputs = workloads.load(name)
    return functools.partial(lw.compile(model), *inputs), model(*inputs)


@torch.no_grad()
def prepare(name: str, setting: Setting) -> float:
    """Returns the seconds of one call."""
    call, expected = compiled(name)
    torch.set_num_threads(setting.threads)
    thread_limit.threads = most_threads() if setting.is_limited else setting.threads
    call()
    start = time.perf_counter()
    output = call()
    seconds = time.perf_counter() - start
    if (error := measure.relative_error(output, expected)) >= measure.TOLERANCE:
        raise ArithmeticError(f"{name} is {error:.2g} off eager with {setting}")
    return seconds


@torch.no_grad()
def calls_a_second(name: str, deadline: float) -> float:
    """The call that ends after the deadline is left out, since the other process may have stopped by then."""
    call, times = compiled(name)[0], [time.time()]
    while times[-1] < deadline:
        call()
        times.append(time.time())
    calls = max(len(times) - 2, 1)
    return calls / (times[calls] - times[0])


# ---- In the parent


def milliseconds(children: Sequence[ProcessPoolExecutor], name: str, setting: Setting) -> float:
    """From one result to the next, in whichever process."""
    children = children[: setting.processes]
    call_seconds = max(child.submit(prepare, name, setting).result() for child in children)
    deadline = time.time() + len(children) * max(SECONDS, (LEAST_CALLS + 0.5) * call_seconds)
    rates = [child.submit(calls_a_second, name, deadline) for child in children]
    return 1e3 / sum(rate.result() for rate in rates)


def report(times: dict[str, dict[str, list[float]]]) -> str:
    def ratios(over: str, under: str) -> list[str]:
        return [f"{statistics.median(ms[over]) / statistics.median(ms[under]):.2f}x" for ms in times.values()]

    rows = [[label, *(measure.with_spread(ms[label]) for ms in times.values())] for label in SETTINGS]
    rows.append(["Gain of two threads over one", *ratios("1 thread", "2 threads")])
    return markdown_table(["Milliseconds a result", *times], rows)


def main(
    names: Annotated[str, typer.Option("--workloads", help="Separated by commas.")] = ",".join(WORKLOADS),
    rounds: Annotated[int, typer.Option(min=1, help="Each runs every setting in turn.")] = 2,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results.")] = RESULTS,
) -> None:
    """Measure compiled models on 1 to 64 threads, and in two processes at once."""
    known = (*workloads.NAMES, *workloads.OTHERS)
    times = {name: {label: [] for label in SETTINGS} for name in chosen(names, known, "--workloads")}
    child = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with child() as first, child() as second, progress_display() as progress:
        task = progress.add_task("", total=len(times) * rounds * len(SETTINGS))
        for name, found in times.items():
            for label, setting in [*SETTINGS.items()] * rounds:
                progress.update(task, description=f"{name}, {label}", refresh=True)
                found[label].append(milliseconds([first, second], name, setting))
                progress.advance(task)
    publish(output / "threads", describe_machine("auto", usable_cores()), report(times), {"ms": times})


if __name__ == "__main__":
    typer.run(main)
