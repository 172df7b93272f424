"""`lampwork doctor`: each thing that Lampwork leans on, and how to mend it."""

from __future__ import annotations

import dataclasses
import shlex
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from rich.text import Text

import lampwork as lw
from lampwork import store
from lampwork.cli.terminal import Announce, Outcome, Row, cause_of, in_bytes
from lampwork.store.connection import connection_to
from lampwork.store.files import make_folder
from lampwork.support import config
from lampwork.support.config import Options
from lampwork.support.cores import usable_cores
from lampwork.targets.cpu import toolchain
from lampwork.targets.cpu.instruction_sets import choose_instruction_set, runnable_instruction_sets

_STYLES = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_PROBE = '#include "vector.h"\nint lw_probe(void) { return 0; }\n'
_HOW_TO_GET = {
    "flash2": "for a CUDA GPU, `pip install flash-attn`",
    "flash3": "for a Hopper GPU, build the folder hopper/ of flash-attention",
    "natten": "for neighborhood attention on a GPU, `pip install natten`",
}


class Diagnostic(NamedTuple):
    name: str
    status: Literal["ok", "absent", "warning", "failed"]
    detail: str
    remedy: str = ""


def doctor(announce: Announce) -> Outcome:
    options, findings = config.resolve(), list[Diagnostic]()
    for name, examine in _EXAMINATIONS.items():
        announce(f"Checking: {name}")
        try:
            findings += examine(options)
        except ImportError as error:
            findings.append(Diagnostic(name, "failed", cause_of(error), "Install it: pip install torch"))
    rows: list[Row] = []
    for name, status, detail, remedy in findings:
        rows.append((name, Text.assemble((f"{status:9}", _STYLES[status]), detail)))
        rows += [("", f"{'':9}{remedy}")] if remedy else []
    passed = all(finding.status != "failed" for finding in findings)
    return Outcome({"passed": passed, "checks": [finding._asdict() for finding in findings]}, rows, passed=passed)


def _compiler(options: Options) -> Iterator[Diagnostic]:
    try:
        command = shlex.join(toolchain.find_compiler(options).command)
        toolchain.build_library(
            [_PROBE], runnable_instruction_sets()[0].flags, dataclasses.replace(options, cache=False)
        )
    except lw.ToolchainError as error:
        remedy = "Run pip install 'lampwork[cc]'; or install gcc 12 or clang 14 or later, with the C library's headers"
        yield Diagnostic("C compiler", "failed", str(error).partition("\n")[0].partition(". ")[0], remedy)
    else:
        yield Diagnostic("C compiler", "ok", command)


def _cpu(options: Options) -> Iterator[Diagnostic]:
    try:
        target = choose_instruction_set(options.cpu_target).name
    except ValueError as error:
        yield Diagnostic("CPU", "failed", str(error), "Unset LAMPWORK_CPU_TARGET")
        return
    detail, best = f"{target}, {usable_cores()} cores", runnable_instruction_sets()[0].name
    if target != best:
        yield Diagnostic("CPU", "warning", detail, f"Unset LAMPWORK_CPU_TARGET to use {best}, which is faster")
    elif target == "baseline":
        yield Diagnostic("CPU", "warning", detail, "The tuned kernels need a CPU with AVX2, AVX-512 or NEON")
    else:
        yield Diagnostic("CPU", "ok", detail)


def _torch(options: Options) -> Iterator[Diagnostic]:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is said here instead
        from lampwork.support.pytorch.versions import refusal_to
    from lampwork.dispatch.entries.interpreter import NO_HEADERS, extension

    refusal = refusal_to(torch.__version__)
    yield Diagnostic("torch", "warning" if refusal else "ok", str(torch.__version__), refusal or "")
    extension.build(options)
    if extension.module:
        yield Diagnostic("Guards", "ok", "checked in C")
    else:
        remedy = "Install Python's headers (apt install python3-dev)" if extension.obstacle == NO_HEADERS else ""
        yield Diagnostic(
            "Guards", "warning", f"checked in Python, which is slower, because {extension.obstacle}", remedy
        )


def _cache(options: Options) -> Iterator[Diagnostic]:
    if not options.cache:
        yield Diagnostic("Cache", "warning", "off, so every process compiles again", "Unset LAMPWORK_CACHE")
        return
    try:
        make_folder(options.cache_dir, options.cache_dir)
        with tempfile.TemporaryFile(dir=options.cache_dir, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        detail = f"{options.cache_dir} cannot be written ({error.strerror})"
        yield Diagnostic("Cache", "failed", detail, "Set LAMPWORK_CACHE_DIR to a folder that can")
    else:
        used = sum(usage.bytes for usage in store.cache_usage(options.cache_dir).values())
        yield Diagnostic("Cache", "ok", f"{options.cache_dir}, {in_bytes(used)} of {in_bytes(options.cache_limit)}")


def _redis(options: Options) -> Iterator[Diagnostic]:
    if options.remote is None:
        yield Diagnostic("Redis", "absent", "set LAMPWORK_REMOTE to share programs and profiles between machines")
    elif fault := connection_to(options.remote).probe():
        yield Diagnostic("Redis", "failed", fault, "Check LAMPWORK_REMOTE and the server, or unset it")
    elif options.remote_secret is None:
        yield Diagnostic("Redis", "warning", "it answers, and shares only profiles", "Set LAMPWORK_REMOTE_SECRET")
    else:
        yield Diagnostic("Redis", "ok", "it answers, and shares programs and profiles")


def _attention(options: Options) -> Iterator[Diagnostic]:
    for name, obstacle in lw.attention_backends().items():
        if obstacle is None:
            yield Diagnostic(f"Attention: {name}", "ok", "available")
        else:
            remedy = f"Optional: {_HOW_TO_GET[name]}" if name in _HOW_TO_GET else ""
            yield Diagnostic(f"Attention: {name}", "absent", obstacle, remedy)


_EXAMINATIONS: dict[str, Callable[[Options], Iterator[Diagnostic]]] = {
    "C compiler": _compiler,
    "CPU": _cpu,
    "torch": _torch,
    "Cache": _cache,
    "Redis": _redis,
    "Attention": _attention,
}
