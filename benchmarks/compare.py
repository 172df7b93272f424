"""Lampwork beside its peers.

For each workload, each engine first starts cold, in a process with empty caches. It then starts again, warm, in a
process that stays. Those processes take turns at rounds of timed calls, so that the machine's moods fall on all alike.
"""

import compileall
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.engines import ENGINES, EXPORTERS, REFERENCE, USUAL
from benchmarks.output import RESULTS, chosen, describe_machine, progress_display, publish
from benchmarks.results import Comparison, Result
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import BREAKING, NAMES, OTHERS, TRAINING
from lampwork.support.cores import usable_cores
from lampwork.support.version import PACKAGE

SETTLE_SECONDS = 0.2  # for the previous engine's threads to stop spinning
MORE = OTHERS + TRAINING + BREAKING


@dataclass(frozen=True)
class Method:
    rounds: int
    threads: int
    cpu_target: str
    cold_starts: bool
    folder: Path

    def starts_cold(self, engine: str) -> bool:
        return self.cold_starts and ENGINES[engine].compiles

    def steps(self, engine: str) -> int:
        return self.starts_cold(engine) + 1 + self.rounds

    def measure(self, workload: str, results: dict[str, Result], announce: Callable[[str], None]) -> None:
        def ask(engine: str, worker: Worker, method: str) -> dict[str, Any] | None:
            result = results[engine]
            try:
                reply = worker.ask(method)
            except WorkerError as error:
                result.crash = str(error)
                return None
            result.relative_error = max(result.relative_error, reply["relative_error"])
            return reply

        with contextlib.ExitStack() as stack:
            caches = {engine: stack.enter_context(self._cache(workload, engine)) for engine in results}
            workers = {}
            if not self.cold_starts:  # no first call is timed, so the processes may load their models side by side
                for engine, cache in caches.items():
                    workers[engine] = stack.enter_context(self._start(workload, engine, cache))
            for engine, result in results.items():
                if results[REFERENCE].failure and engine != REFERENCE:
                    result.crash = "not run, since eager failed"
                    continue
                cache = caches[engine]
                if self.starts_cold(engine):
                    announce(f"{workload}, {engine}: cold start")
                    with self._start(workload, engine, cache) as worker:
                        result.cold = ask(engine, worker, "first_call")
                if not result.failure:
                    announce(f"{workload}, {engine}: start")
                    if engine not in workers:
                        workers[engine] = stack.enter_context(self._start(workload, engine, cache))
                    result.warm = ask(engine, workers[engine], "first_call")

            for number in range(1, self.rounds + 1):
                for engine, worker in workers.items():
                    if not results[engine].failure:
                        announce(f"{workload}, {engine}: round {number}")
                        time.sleep(SETTLE_SECONDS)
                        if reply := ask(engine, worker, "round"):
                            results[engine].rounds_ms.append(reply["ms"])

    @contextlib.contextmanager
    def _cache(self, workload: str, engine: str) -> Iterator[Path]:
        if self.starts_cold(engine):
            with tempfile.TemporaryDirectory(prefix="lampwork-bench-") as empty:
                yield Path(empty)
        else:
            yield self.folder / "cache" / engine / (workload if engine.startswith(EXPORTERS) else "")

    def _start(self, workload: str, engine: str, cache: Path) -> Worker:
        logs = self.folder / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        return Worker(workload, engine, threads=self.threads, cpu_target=self.cpu_target, cache=cache, folder=logs)


def main(
    workloads: Annotated[str, typer.Option(help=f"Comma-separated. Also {', '.join(MORE)}.")] = ",".join(NAMES),
    engines: Annotated[str, typer.Option(help=f"Of {', '.join(ENGINES)}. Eager always runs.")] = ",".join(USUAL),
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of at least ten timed calls.")] = 3,
    threads: Annotated[int, typer.Option(min=1)] = usable_cores(),
    cpu_target: Annotated[str, typer.Option(help="The instruction set. ONNX Runtime cannot be held to it.")] = "auto",
    skip_cold: Annotated[bool, typer.Option("--skip-cold", help="Time no first call; keep caches for reuse.")] = False,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for results and logs.")] = RESULTS,
) -> None:
    """Measure speed, first-call time and memory. Exits with 1 if an engine fails or differs from eager."""
    comparison = Comparison(
        chosen(workloads, NAMES + MORE, "--workloads"),
        chosen(f"{REFERENCE},{engines}", ENGINES, "--engines"),
        not skip_cold,
    )
    compileall.compile_dir(PACKAGE, quiet=1)  # as pip has done for the peers, but not for an editable install
    machine = describe_machine(cpu_target, threads)
    method = Method(rounds, threads, cpu_target, comparison.cold_starts, output.absolute())

    with progress_display() as progress:
        steps = sum(map(method.steps, comparison.engines))
        task = progress.add_task("", total=steps * len(comparison.workloads))

        def announce(step: str) -> None:
            progress.update(task, description=step, advance=1, refresh=True)

        for done, (workload, results) in enumerate(comparison.results.items(), start=1):
            method.measure(workload, results, announce)
            progress.update(task, completed=done * steps)
            summary = (f"{name} {result.failure or f'{result.ms:.2f} ms'}" for name, result in results.items())
            progress.console.print(f"{workload}: {', '.join(summary)}", markup=False, highlight=False)

    publish(output / "compare", machine, comparison.as_markdown(), comparison.as_json())
    (output / "compare.svg").write_text(comparison.as_chart())
    if comparison.failures():
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
