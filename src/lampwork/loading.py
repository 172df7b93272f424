"""`load`."""

from __future__ import annotations

import os
from typing import Any

from lampwork.packaging.container import reading
from lampwork.packaging.loaded import Package, checked_threads
from lampwork.packaging.opened import open_package


def load(path: str | os.PathLike[str], threads: int | None = None, *, verify: bool = True) -> Any:
    """Opens what `export` wrote, as a `Package`; or what a generator's `export` wrote, as a `Generator`.

    A package holds native code, so it deserves the trust of a program.

    threads: by default as many as torch uses, or without torch, every core that this process may.
    verify: with False the weights are not checked, which spares reading them. Everything else still is.
    """
    threads, opened = checked_threads(threads), open_package(path, verify)
    assert opened.path is not None
    with reading(opened.path):
        if "generation" not in opened.contents.manifest:
            return Package(opened, threads)
        from lampwork.generation.generator import Generator

        return Generator(opened, threads)
