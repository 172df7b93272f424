"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, quota() or cores)


@functools.cache
def quota(root: Path = _CGROUPS) -> int | None:
    """A container's share of CPU time, in cores and rounded up."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # no limit reads as "max" or -1
            allowed, period = (int(word) for name in names for word in (root / name).read_text().split())
            return math.ceil(allowed / period) if allowed > 0 else None
    return None
