"""Compiles the kernels in the working folder, several at once. It runs as a process of its own, without torch.

    python -m lampwork.targets.triton.worker CAPABILITY PROCESSES

Each `NAME.py` has its settings in `NAME.json`, and gives `NAME.cubin`, `NAME.ptx` and `NAME.shared`.
"""

from __future__ import annotations

import functools
import json
import multiprocessing
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import cache


def compile_kernel(target: GPUTarget, path: Path) -> None:
    settings = json.loads(path.with_suffix(".json").read_text())
    function = runpy.run_path(str(path))[path.stem]
    hints = {(n,): [["tt.divisibility", 16]] for n, is_aligned in enumerate(settings["is_aligned"]) if is_aligned}
    source = ASTSource(function, dict(zip(function.arg_names, settings["parameters"], strict=True)), attrs=hints)
    options = {
        "num_warps": settings["warps"],
        "num_stages": settings["stages"],
        "enable_fp_fusion": settings["contracts"],
        "enable_reflect_ftz": False,  # torch keeps subnormal numbers
        "sanitize_overflow": False,
    }
    compiled = triton.compile(source, target, options)
    if "tl.dot" in path.read_text() and _spills(compiled.asm["cubin"], path.with_suffix(".cubin")):
        # ptxas may spill so that more programs fit, but what limits a product's programs is shared memory.
        compiled = triton.compile(source, target, options | {"maxnreg": min(255, 2048 // settings["warps"])})
    assert not (compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size)
    path.with_suffix(".cubin").write_bytes(compiled.asm["cubin"])
    path.with_suffix(".ptx").write_text(compiled.asm["ptx"])
    path.with_suffix(".shared").write_text(str(compiled.metadata.shared))


def _spills(cubin: bytes, path: Path) -> bool:
    path.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(path)]
    return b" STACK:0 " not in subprocess.run(command, capture_output=True, check=True).stdout


def main(capability: int, processes: int) -> None:
    # Triton would hash its own 400 MB for the key of a cache that is thrown away with this folder.
    cache.triton_key = lambda: triton.__version__
    target = GPUTarget("cuda", capability, 32)
    make_backend(target).hash()  # it asks ptxas for its version, which the children then know
    paths = sorted(Path.cwd().glob("*.py"), key=lambda path: ("tl.dot" not in path.read_text(), -path.stat().st_size))
    with ProcessPoolExecutor(min(processes, len(paths)), multiprocessing.get_context("fork")) as pool:
        list(pool.map(functools.partial(compile_kernel, target), paths))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
