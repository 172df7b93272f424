"""Time, error and memory, as every benchmark measures them."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

TOLERANCE = 1e-4
WARM_UP_CALLS = 2
LEAST_CALLS = 10
LEAST_SECONDS = 0.5


def median_ms(call: Callable[[], object]) -> float:
    for _ in range(WARM_UP_CALLS):
        call()
    seconds: list[float] = []
    deadline = time.perf_counter() + LEAST_SECONDS
    while len(seconds) < LEAST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def in_turns(calls: list[Callable[[], object]], rounds: int) -> list[list[float]]:
    times = [[median_ms(call) for call in calls] for _ in range(rounds)]
    return [list(each) for each in zip(*times, strict=True)]


def with_spread(times: list[float]) -> str:
    middle = statistics.median(times)
    return f"{middle:.{4 if middle >= 1000 else 3}g} ±{(max(times) - min(times)) / 2 / middle:.0%}"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest expected magnitude; infinite for a NaN, or another shape or type."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    error = float((actual - expected).abs().max() / expected.abs().max())
    return math.inf if math.isnan(error) else error


def error_in_norm(actual: Tensor, expected: Tensor) -> float:
    """The norm of the differences over that of the expected values."""
    return float((actual - expected).norm() / expected.norm()) if actual.shape == expected.shape else math.inf


def page_in_weights(model: nn.Module) -> int:
    """Reads every weight and returns their size.

    A checkpoint may be mapped from its file. Reading it in would then pass for the first call's time and memory.
    """
    tensors = {tensor.data_ptr(): tensor for tensor in (*model.parameters(), *model.buffers())}
    for tensor in tensors.values():
        tensor.sum()
    return sum(tensor.nbytes for tensor in tensors.values())


def resident_bytes() -> dict[str, int]:
    """Live memory, as `anonymous` (where a copy of the weights would be) and `mapped` from files. Linux only."""
    _release_free_memory()
    status = _status()
    return {"anonymous": status["RssAnon"] + status["RssShmem"], "mapped": status["RssFile"]} if status else {}


def peak_bytes(call: Callable[[], object]) -> int | None:
    """How far resident memory rises during a call, where the kernel lets its high-water mark be reset."""
    _release_free_memory()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = _status()["VmRSS"]
    call()
    return max(0, _status()["VmHWM"] - before)


def highest_resident_bytes() -> int:
    """Since the process began, or since `peak_bytes` last did. Linux only."""
    return _status()["VmHWM"]


def _release_free_memory() -> None:
    """Pages that malloc keeps would count as used now, and would hide an allocation later."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)


def _status() -> dict[str, int]:
    try:
        lines = Path("/proc/self/status").read_text().splitlines()
    except OSError:
        return {}
    return {line.split(":")[0]: 1024 * int(line.split()[1]) for line in lines if line.endswith(" kB")}
