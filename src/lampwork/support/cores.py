"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CHOOSES_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_PINS_THREADS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    cores = _allowed_cores()
    return min(cores, quota() or cores)


def most_threads() -> int:
    """How many threads a call can use to any gain.

    A quota limits the average, so a short call may rightly exceed it. Choosing a count in the environment allows that.
    """
    return _allowed_cores() if any(map(os.environ.get, _CHOOSES_THREADS)) else usable_cores()


def _allowed_cores() -> int:
    # Told to pin its threads, OpenMP pins the main one too, whose mask then says nothing about the process.
    is_pinned = any(os.environ.get(name, "").lower() not in ("", "false") for name in _PINS_THREADS)
    if is_pinned or not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len(os.sched_getaffinity(os.getpid()))


@functools.cache
def quota(root: Path = Path("/")) -> int | None:
    """The least share of CPU time that this process's control group or one above it has, in cores and rounded up."""
    shares = []
    with contextlib.suppress(OSError, ValueError):
        for folder, names in _cpu_groups(root):
            with contextlib.suppress(OSError, ValueError):  # no limit reads as "max" or -1
                allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if allowed > 0 and period > 0:
                    shares.append(math.ceil(allowed / period))
    return min(shares, default=None)


def _cpu_groups(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """The folder of each such group that is in sight, and the files there that state its quota."""
    groups = {}
    for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (kind := filesystem.partition(" ")[0]) in groups:
            top, folder = mount.split()[3:5]  # a container may be shown only its own part of the tree
            below = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else PurePosixPath()
            for group in (below, *below.parents):
                yield root / folder.lstrip("/") / group, _QUOTA_FILES[kind]
