"""What the packages for a GPU have in common: where their tensors belong, and a library that only checks inputs."""

from __future__ import annotations

from typing import Any

import torch

from lampwork.frontend.export import flattening
from lampwork.frontend.export.flattening import Flattened
from lampwork.packaging.tables import Tables, write_tables
from lampwork.support.config import Options
from lampwork.support.errors import PackageError
from lampwork.targets.cpu import c_files
from lampwork.targets.cpu.toolchain import build_library

# The checks share a file with the code that calls a native program. In a package that needs torch, it never does.
_NO_PROGRAM = """
int lw_run(const lw_host *host, void *context, lw_slot *slots, int threads) { return LW_HOST_FAILED; }
int lw_prepare(const lw_host *host, void *context, lw_slot *slots, int threads) { return LW_HOST_FAILED; }
"""


def device_of(flat: Flattened) -> torch.device:
    others = [device for device in flat.devices if device.type != "cpu"]
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise PackageError(f"a package runs on the CPU and one CUDA device, not on {', '.join(map(str, others))}")
    return others[0] if others else torch.device("cpu")


def describe_placement(flat: Flattened) -> dict[str, Any]:
    device, kinds = (
        device_of(flat),
        [one.device.type for one in flattening.examples_of(flat.graph)[0][len(flat.sources) :]],
    )
    return {
        "device": device.type,
        "capability": torch.cuda.get_device_capability(device) if device.type == "cuda" else None,
        "weight_devices": kinds[: len(flat.weights)],
        "input_devices": kinds[len(flat.weights) :],
    }


def checking_members(name: str, tables: Tables, options: Options) -> dict[str, bytes]:
    checks = build_library([write_tables(tables) + _NO_PROGRAM], (), options, support=c_files.find("package.c"))
    return {f"source/{path.name}": path.read_bytes() for path in c_files.find("*.h", "loader.c")} | {
        name: checks.read_bytes()
    }
