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
from lampwork import config, store
from lampwork.cli.terminal import Announce, Outcome, Row, cause_of, in_bytes
from lampwork.codegen import toolchain
from lampwork.codegen.targets import choose_target, runnable_targets
from lampwork.config import Options
from lampwork.runtime.cores import usable_cores
from lampwork.store.files import make_folder
from lampwork.store.link import link_to

_STYLES = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_PROBE = '#include "vector.h"\nint lw_probe(void) { return 0; }\n'
_HOW_TO_GET = {
    "flash2": "for a CUDA GPU, `pip install flash-attn`",
    "flash3": "for a Hopper GPU, build the folder hopper/ of flash-attention",
    "natten": "for neighborhood attention on a GPU, `pip install natten`",
}


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "absent", "warning", "failed"]
    detail: str
    remedy: str = ""


def doctor(announce: Announce) -> Outcome:
    options, findings = config.resolve(), list[Finding]()
    for name, examine in _EXAMINATIONS.items():
        announce(f"Checking: {name}")
        try:
            findings += examine(options)
        except ImportError as error:
            findings.append(Finding(name, "failed", cause_of(error), "Install it: pip install torch"))
    rows: list[Row] = []
    for name, status, detail, remedy in findings:
        rows.append((name, Text.assemble((f"{status:9}", _STYLES[status]), detail)))
        rows += [("", f"{'':9}{remedy}")] if remedy else []
    passed = all(finding.status != "failed" for finding in findings)
    return Outcome({"passed": passed, "checks": [finding._asdict() for finding in findings]}, rows, passed=passed)


def _compiler(options: Options) -> Iterator[Finding]:
    try:
        command = shlex.join(toolchain.find_compiler(options).command)
        toolchain.build_library([_PROBE], runnable_targets()[0].flags, dataclasses.replace(options, cache=False))
    except lw.ToolchainError as error:
        remedy = "Install gcc 12 or clang 14 or later, with the C library's headers, or name one in LAMPWORK_CC"
        yield Finding("C compiler", "failed", str(error).partition("\n")[0].partition(". ")[0], remedy)
    else:
        yield Finding("C compiler", "ok", command)


def _cpu(options: Options) -> Iterator[Finding]:
    try:
        target = choose_target(options.cpu_target).name
    except ValueError as error:
        yield Finding("CPU", "failed", str(error), "Unset LAMPWORK_CPU_TARGET")
        return
    detail, best = f"{target}, {usable_cores()} cores", runnable_targets()[0].name
    if target != best:
        yield Finding("CPU", "warning", detail, f"Unset LAMPWORK_CPU_TARGET to use {best}, which is faster")
    elif target == "baseline":
        yield Finding("CPU", "warning", detail, "The tuned kernels need a CPU with AVX2, AVX-512 or NEON")
    else:
        yield Finding("CPU", "ok", detail)


def _torch(options: Options) -> Iterator[Finding]:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is said here instead
        from lampwork.compat.versions import objection_to
    from lampwork.driver.walk import NO_HEADERS, helper

    objection = objection_to(torch.__version__)
    yield Finding("torch", "warning" if objection else "ok", str(torch.__version__), objection or "")
    helper.build(options)
    if helper.module:
        yield Finding("Guards", "ok", "checked in C")
    else:
        remedy = "Install Python's headers (apt install python3-dev)" if helper.obstacle == NO_HEADERS else ""
        yield Finding("Guards", "warning", f"checked in Python, which is slower, because {helper.obstacle}", remedy)


def _cache(options: Options) -> Iterator[Finding]:
    if not options.cache:
        yield Finding("Cache", "warning", "off, so every process compiles again", "Unset LAMPWORK_CACHE")
        return
    try:
        make_folder(options.cache_dir, options.cache_dir)
        with tempfile.TemporaryFile(dir=options.cache_dir, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        detail = f"{options.cache_dir} cannot be written ({error.strerror})"
        yield Finding("Cache", "failed", detail, "Set LAMPWORK_CACHE_DIR to a folder that can")
    else:
        used = sum(usage.bytes for usage in store.cache_usage(options.cache_dir).values())
        yield Finding("Cache", "ok", f"{options.cache_dir}, {in_bytes(used)} of {in_bytes(options.cache_limit)}")


def _redis(options: Options) -> Iterator[Finding]:
    if options.remote is None:
        yield Finding("Redis", "absent", "set LAMPWORK_REMOTE to share programs and profiles between machines")
    elif fault := link_to(options.remote).probe():
        yield Finding("Redis", "failed", fault, "Check LAMPWORK_REMOTE and the server, or unset it")
    elif options.remote_secret is None:
        yield Finding("Redis", "warning", "it answers, and shares only profiles", "Set LAMPWORK_REMOTE_SECRET")
    else:
        yield Finding("Redis", "ok", "it answers, and shares programs and profiles")


def _attention(options: Options) -> Iterator[Finding]:
    for name, obstacle in lw.attention_backends().items():
        if obstacle is None:
            yield Finding(f"Attention: {name}", "ok", "available")
        else:
            remedy = f"Optional: {_HOW_TO_GET[name]}" if name in _HOW_TO_GET else ""
            yield Finding(f"Attention: {name}", "absent", obstacle, remedy)


_EXAMINATIONS: dict[str, Callable[[Options], Iterator[Finding]]] = {
    "C compiler": _compiler,
    "CPU": _cpu,
    "torch": _torch,
    "Cache": _cache,
    "Redis": _redis,
    "Attention": _attention,
}
