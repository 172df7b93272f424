"""The tuned kernels as object files that are built with the wheel, so that they cost a cold start nothing.

Each is named by a hash of all that it was made from. One that was built for another system, or before its source was
edited, is therefore never found, and that file is compiled on first use like any other. `setup.py` imports this
module before anything is installed, so it needs only the standard library.
"""

from __future__ import annotations

import functools
import hashlib
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lampwork.support.version import PACKAGE
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.instruction_sets import COMMON_FLAGS, InstructionSet

FOLDER = Path("targets/cpu/objects")
"""Where they lie in the package."""

# The runtime is left out, since what it calls in libc depends on the version that it was compiled against.
_SOURCES = dict.fromkeys(
    (*c_files.CHAIN, *c_files.ATTENTION_BACKWARD, *c_files.PAGES, *c_files.QUANTIZED, *c_files.SORT)
)
_MOST_COMPILERS = 8


def find(source: Path, flags: Sequence[str]) -> Path | None:
    """`flags` are all of the compiler's."""
    return path if source in _SOURCES and (path := PACKAGE / FOLDER / _name(source, flags)).exists() else None


def build(package: Path, compiler: Sequence[str], targets: Iterable[InstructionSet]) -> None:
    """Puts them in a copy of the package, or in the package itself."""

    def compile_one(source: Path, flags: Sequence[str]) -> None:
        output, includes = folder / _name(source, flags), (f"-I{one}" for one in c_files.FOLDERS)
        subprocess.run([*compiler, *flags, *includes, "-c", source, "-o", output], check=True)

    shutil.rmtree(folder := package / FOLDER, ignore_errors=True)
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(_MOST_COMPILERS) as pool:
        jobs = [pool.submit(compile_one, source, (*COMMON_FLAGS, *one.flags)) for one in targets for source in _SOURCES]
    for job in jobs:
        job.result()


def _name(source: Path, flags: Sequence[str]) -> str:
    system = sys.platform, platform.machine(), platform.libc_ver()[0]
    digest = hashlib.sha256(repr((system, tuple(flags), _headers(), source.read_bytes())).encode())
    return f"{source.stem}-{digest.hexdigest()[:24]}.o"


@functools.cache
def _headers() -> str:
    headers = (header for folder in c_files.FOLDERS for header in sorted(folder.glob("*.h")))
    return hashlib.sha256(b"".join(header.read_bytes() for header in headers)).hexdigest()
