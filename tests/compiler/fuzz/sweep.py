"""`make fuzz`: many random programs. Each that fails is cut down and printed, ready for `test_regressions.py`."""

import contextlib
import dataclasses
from typing import Annotated

import hypothesis
import torch
import typer

import lampwork as lw
from lampwork.runtime.library import thread_limit
from lampwork.targets.cpu import toolchain
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets
from tests.compiler.fuzz.judge import check
from tests.compiler.fuzz.programs import programs

ROUND, BATCH = 200, 10
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0")  # which builds four times as fast


def draw_programs(seed, count):
    drawn = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=2 * count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def collect(program):
        drawn[program] = None

    collect()
    return list({program.body: program for program in drawn}.values())[-count:]  # the first are the simplest


def fault(*batch):
    try:
        check(*batch)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def cut_down(program):
    """Drops steps and outputs while the program still runs in eager and still fails."""
    for place in reversed(range(len(program.body) - 1)):
        before, after = program.body[:place], program.body[place + 1 :]
        name = program.body[place].partition(" = ")[0]
        for body in ((*program.body[: place + 1], f"return {name},"), (*before, *after)):
            smaller = dataclasses.replace(program, body=body)
            with contextlib.suppress(Exception):
                smaller.function()(*smaller.arguments())
                if smaller != program and fault(smaller):
                    program = smaller
                    break
    return program


def main(
    count: Annotated[int, typer.Option(help="How many programs.")] = 10_000,
    seed: Annotated[int, typer.Option(help="Of the first round; the next rounds count on from it.")] = 0,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    sanitize: Annotated[bool, typer.Option(help="Needs the sanitizer to be loaded, as `make fuzz` does.")] = False,
):
    """Exits with 1 if a program differs from eager."""
    torch.set_num_threads(threads)
    thread_limit.threads = threads
    if sanitize:
        toolchain.COMMON_FLAGS += SANITIZERS
    done = failures = 0
    while done < count:
        drawn, target = (
            draw_programs(seed, min(ROUND, count - done)),
            runnable_instruction_sets()[seed % len(runnable_instruction_sets())],
        )
        for dynamic in (False, True):
            kind = [program for program in drawn if program.dynamic == dynamic]
            for batch in (kind[start : start + BATCH] for start in range(0, len(kind), BATCH)):
                with lw.options(cpu_target=target.name):
                    if together := fault(*batch):
                        failing = [cut_down(program) for program in batch if fault(program)]
                        failures += len(failing) or 1
                        for report in [f"{p},\n    # {fault(p)}" for p in failing] or [
                            f"{batch}\n    # together: {together}"
                        ]:
                            print(f"    {report}", flush=True)
        done += len(drawn)
        print(f"{done} programs, {failures} failures (seed {seed}, {target.name})", flush=True)
        seed += 1
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
