"""Triton source to cubins, by way of the cache."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from lampwork.runtime.gpu.stages import GpuKernel
from lampwork.store import make_key, open_store
from lampwork.support.config import Options
from lampwork.support.cores import usable_cores
from lampwork.support.errors import ToolchainError
from lampwork.targets.cpu.toolchain import MESSAGE_LINES
from lampwork.targets.triton.emitter.kernels import KernelSource
from lampwork.targets.triton.hardware import Hardware

_OLDEST_TRITON = (3, 6)
_THREADS_IN_A_WARP = 32
_HEADER_BYTES = 8
"""A cached kernel starts with how much shared memory it takes."""


@functools.cache
def triton_version() -> str:
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise ToolchainError("the triton backend needs Triton; install Lampwork's extra `triton`") from None
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        raise ToolchainError(f"the triton backend needs Triton 3.6 or later, and this is {version}")
    return version


def build_kernels(sources: Sequence[KernelSource], hardware: Hardware, options: Options) -> tuple[GpuKernel, ...]:
    """Those that the cache lacks are compiled together."""
    if not hardware.capability:
        return tuple(GpuKernel(one.name, one.module.encode(), one.parameters, 0, 0) for one in sources)
    store, common = open_store(options), (triton_version(), _worker_source(), hardware.capability, options.cache_tag)
    keys = {one: make_key(common, one.module, one[2:]) for one in sources}
    found = {one: content for one, key in keys.items() for _, content in store.read(key, ".o")}
    if missing := [one for one in keys if one not in found]:
        with compiled(missing, hardware) as folder:
            for one in missing:
                shared = int((folder / f"{one.name}.shared").read_text())
                found[one] = shared.to_bytes(_HEADER_BYTES, "little") + (folder / f"{one.name}.cubin").read_bytes()
                try:
                    store.write(keys[one], found[one], ".o")
                except OSError as error:
                    store.give_up_writing(error)
    return tuple(_kernel(one, found[one], hardware) for one in sources)


def _kernel(source: KernelSource, content: bytes, hardware: Hardware) -> GpuKernel:
    if (shared := int.from_bytes(content[:_HEADER_BYTES], "little")) > hardware.shared_bytes:
        raise ToolchainError(
            f"{source.name} takes {shared} bytes of shared memory, and the GPU has {hardware.shared_bytes}"
        )
    return GpuKernel(source.name, content[_HEADER_BYTES:], source.parameters, source.warps * _THREADS_IN_A_WARP, shared)


@functools.cache
def _worker_source() -> str:
    return Path(__file__).with_name("worker.py").read_text("utf-8")


@contextlib.contextmanager
def compiled(sources: Sequence[KernelSource], hardware: Hardware) -> Iterator[Path]:
    """A folder with the files that `worker.py` makes."""
    with tempfile.TemporaryDirectory(prefix="lampwork-triton-") as name, tempfile.TemporaryFile() as log:
        folder = Path(name)
        for one in sources:
            (folder / f"{one.name}.py").write_text(one.module, "utf-8")
            (folder / f"{one.name}.json").write_text(json.dumps(one._asdict()))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path if path),  # noqa: PTH100
            "TRITON_CACHE_DIR": str(folder / "cache"),
            "TRITON_DISABLE_LINE_INFO": "1",  # it would put this folder's name in each cubin
            "TRITON_INTERPRET": "0",
        }
        command = [sys.executable, "-m", f"{__package__}.worker", str(hardware.capability), str(usable_cores())]
        # A session, so that its children and their ptxas can be stopped with it.
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        if status:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()[-MESSAGE_LINES:]
            raise ToolchainError("\n".join([f"Triton exited with status {status}:", *lines]))
        yield folder
