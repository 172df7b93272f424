"""The instruction sets that code is generated for, and which of them this CPU can run."""

from __future__ import annotations

import functools
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

COMMON_FLAGS = (
    "-O2",
    "-std=gnu11",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # a multiply and an add fuse only where the source says so
    "-fno-math-errno",
    "-fwrapv",  # integers wrap, as they do in torch
    "-fno-strict-aliasing",
    "-ffunction-sections",  # so that the linker can drop the kernels of a batch that a program does not use
)

OTHER_SYSTEM, OLDEST_GLIBC = "--target=", "2.17"
"""Only zig takes that flag, since it alone brings the headers and libraries of other systems."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    """How many float32 values a vector holds."""
    flags: tuple[str, ...]
    architecture: str | None = None
    """This is None for code that any processor runs."""

    @property
    def features(self) -> frozenset[str]:
        """What the CPU must have. Each is named as its compiler flag is."""
        return frozenset(flag.removeprefix("-m") for flag in self.flags if flag.startswith("-m"))


_AVX2 = ("-mavx2", "-mfma", "-mf16c")

INSTRUCTION_SETS = (  # best first
    InstructionSet("avx512", 16, ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", *_AVX2), "x86_64"),
    InstructionSet("avx2", 8, _AVX2, "x86_64"),
    InstructionSet("neon", 4, ("-DLW_NEON",), "aarch64"),
    InstructionSet("baseline", 4, ()),
)


def architecture() -> str:
    """This machine's architecture, by Linux's name for it."""
    machine = platform.machine()
    return "aarch64" if machine == "arm64" else machine


def instruction_sets_of_this_architecture() -> tuple[InstructionSet, ...]:
    return tuple(target for target in INSTRUCTION_SETS if target.architecture in (None, architecture()))


def runnable_instruction_sets() -> tuple[InstructionSet, ...]:
    """The targets that this CPU can run, best first."""
    return tuple(target for target in instruction_sets_of_this_architecture() if target.features <= cpu_features())


def choose_instruction_set(name: str) -> InstructionSet:
    """The target that a value of the `cpu_target` option stands for."""
    runnable = runnable_instruction_sets()
    if name == "auto":
        return runnable[0]
    target = next((target for target in INSTRUCTION_SETS if target.name == name), None)
    if target in runnable:
        return target
    choices = ", ".join(["auto", *(target.name for target in runnable)])
    if target is None:
        raise ValueError(f"unknown cpu_target {name!r}; choose from {choices}")
    missing = ", ".join(sorted(target.features - cpu_features()))
    cause = f"lacks {missing}" if target.architecture == architecture() else f"is not {target.architecture}"
    raise ValueError(f"this CPU cannot run cpu_target {name!r}, since it {cause}; choose from {choices}")


@functools.cache
def cpu_features() -> frozenset[str]:
    """The x86 features that the operating system reports; none on other processors, or where it does not say."""
    try:
        return frozenset(_macos_features() if sys.platform == "darwin" else _linux_features())
    except OSError:
        return frozenset()


def _linux_features() -> list[str]:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].split() for line in lines if line.startswith("flags")), [])


def _macos_features() -> list[str]:
    import subprocess  # slow to import, and a package's start is timed

    command = ["/usr/sbin/sysctl", "-in", "machdep.cpu.features", "machdep.cpu.leaf7_features"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.lower().split()


def instruction_sets_to_build(names: Sequence[str] | None, cpu_target: str, glibc: str | None) -> list[InstructionSet]:
    """For a package, which is for one architecture. By default `cpu_target` if that is set, or else all of this one's.

    Each has its architecture filled in. One for another architecture, or for a given glibc, has a flag that says so.
    """
    known = {target.name: target for target in INSTRUCTION_SETS}
    if names is None:
        names = [one.name for one in instruction_sets_of_this_architecture()] if cpu_target == "auto" else [cpu_target]
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= known.keys():
        raise ValueError(f"targets must be some of {', '.join(known)}, not {names!r}")
    machine, *others = sorted({kind for name in names if (kind := known[name].architecture)}) or [architecture()]
    if others:
        raise ValueError(f"targets must be for one architecture, and {names!r} are for {machine} and {others[0]}")
    is_for_elsewhere = glibc is not None or machine != architecture()
    flags = (f"{OTHER_SYSTEM}{machine}-linux-gnu.{glibc or OLDEST_GLIBC}",) if is_for_elsewhere else ()
    return [replace(one, flags=one.flags + flags, architecture=machine) for name, one in known.items() if name in names]


def platform_of(target: InstructionSet) -> list[str]:
    """As a package's manifest has it."""
    if any(flag.startswith(OTHER_SYSTEM) for flag in target.flags):
        return ["Linux", str(target.architecture)]
    return [platform.system(), platform.machine()]
