"""`make fuzz-python`: many random Python programs. Each that fails is printed with its seed."""

import multiprocessing
import os
import tempfile
import traceback
from typing import Annotated

import torch
import typer

from lampwork.support.cores import usable_cores
from tests.compiler.fuzz.python_judge import check

PROGRAMS_IN_A_PROCESS = 250
"""Dynamo keeps something of every function that it has seen."""


def fault(seed):
    torch.set_num_threads(1)
    try:
        check(seed)
    except AssertionError as error:
        return str(error)
    except Exception:
        return f"Seed {seed}:\n{traceback.format_exc()}"
    return None


def main(
    count: Annotated[int, typer.Option(help="How many programs.")] = 5000,
    seed: Annotated[int, typer.Option(help="Of the first program.")] = 0,
    processes: Annotated[int, typer.Option(min=1)] = usable_cores(),
):
    """Exits with 1 if a program differs from eager."""
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAMPWORK_CACHE_DIR"] = folder
        with multiprocessing.get_context("spawn").Pool(processes, maxtasksperchild=PROGRAMS_IN_A_PROCESS) as pool:
            for done, report in enumerate(pool.imap_unordered(fault, range(seed, seed + count)), 1):
                failures += bool(report)
                if report or done % 100 == 0 or done == count:
                    print(f"{report or ''}\n{done} programs, {failures} failures".lstrip(), flush=True)
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
