"""`make bench WHAT=cubins`: compiles the kernels of the six workloads and of attention for GPUs, with none at hand.

It reports what each kind takes, and fails if one spills, or if a matmul or attention has no tensor-core instruction.
"""

import contextlib
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import fx
from triton.backends.nvidia.compiler import get_ptxas

import lampwork as lw
from benchmarks import workloads
from benchmarks.output import chosen, markdown_table
from lampwork.compiler import Lowered
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.support import config
from lampwork.targets.triton import toolchain
from lampwork.targets.triton.emitter.kernels import KernelSource
from lampwork.targets.triton.hardware import Hardware
from lampwork.targets.triton.target import TritonTarget

A100, H100 = Hardware(80, 108), Hardware(90, 132)
Example = tuple[Callable[..., Any], tuple[Any, ...]]


class Resources(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    uses_tensor_cores: bool
    has_dot: bool
    loads_vectors: bool

    def is_sound(self, hardware: Hardware) -> bool:
        return (
            not self.spilled_bytes
            and self.shared_bytes <= hardware.shared_bytes
            and self.uses_tensor_cores == self.has_dot
        )


def kernels_of(example: Example, targets: Sequence[Hardware]) -> dict[Hardware, list[KernelSource]]:
    """Traces on the CPU, and runs nothing. If the result has gradients, their kernels are included."""
    options, found = config.resolve(cache=True), {hardware: list[KernelSource]() for hardware in targets}

    class GeneratedError(Exception):
        pass

    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        for hardware in targets:
            target = TritonTarget(options, torch.device("cpu"), hardware)

            def generate(lowered: Lowered, target: TritonTarget = target) -> Any:
                found[target.hardware] += target.generate(lowered.schedule(target).schedule).stager.kernels

            NativeBackend(options, generate, target).for_graph(graph, inputs)
        raise GeneratedError

    with contextlib.suppress(GeneratedError):
        lw.compile(example[0], backend=backend, fullgraph=True, cache=False)(*example[1])
    return {hardware: list(dict.fromkeys(kernels)) for hardware, kernels in found.items()}


def resources(kernels: Sequence[KernelSource], hardware: Hardware) -> Iterator[Resources]:
    ptxas = get_ptxas(hardware.capability).path  # Triton brings several, and writes PTX for the one that it would use
    with toolchain.compiled(kernels, hardware) as folder:
        for one in kernels:
            ptx = (path := Path(folder, f"{one.name}.ptx")).read_text()
            architecture = re.findall(r"\.target (\w+)", ptx)[0]
            command = [ptxas, "-v", "--gpu-name", architecture, str(path), "-o", str(path.with_suffix(".o"))]
            log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            registers, spilled = (
                sum(map(int, re.findall(rf"(\d+) {what}", log))) for what in ("registers", "bytes spill stores")
            )
            shared, has_vectors = (
                int(path.with_suffix(".shared").read_text()),
                bool(re.search(r"cp\.async|ld\.global\.v[24]", ptx)),
            )
            yield Resources(one.name, registers, spilled, shared, "mma" in ptx, "tl.dot" in one.function, has_vectors)


def attentions() -> Iterator[Example]:
    def operands(*shape: int, key_heads: int = 8, learns: bool = True) -> tuple[torch.Tensor, ...]:
        shapes = shape, *[(*shape[:-2], key_heads, shape[-1])] * 2
        return tuple(torch.empty(one, dtype=torch.bfloat16, requires_grad=learns) for one in shapes)

    def attend(**options: Any) -> Callable[..., Any]:
        return lambda *operands: lw.attention(*operands, **options)

    for dim in (64, 128, 256):
        yield attend(causal=True), operands(2, 4096, 16, dim)
    yield attend(window=(512, 0), softcap=50.0), operands(2, 4096, 16, 128)
    yield attend(mask=torch.ones(2, 1, 4096, 4096, dtype=torch.bool)), operands(2, 4096, 8, 64)
    yield attend(varlen=lw.Varlen.from_lengths([1000, 3096]), causal=True), operands(1, 4096, 16, 128)
    yield (lambda *operands: lw.neighborhood_attention(*operands, window=7)), operands(2, 56, 56, 8, 32)
    pages = {"block_table": torch.zeros(4, 256, dtype=torch.int32), "key_lengths": torch.ones(4, dtype=torch.int32)}
    yield attend(**pages), (operands(4, 1, 32, 128, learns=False)[0], *operands(1024, 16, 32, 128, learns=False)[1:])


def examples(name: str) -> Iterator[Example]:
    if name == "attention":
        yield from attentions()
        return
    with torch.no_grad():
        yield workloads.cast(workloads.load(name, workloads.untrained), torch.device("cpu"), torch.bfloat16)


NAMES = (*workloads.NAMES, "attention")


def main(names: Annotated[str, typer.Option("--workloads", help="Comma-separated.")] = ",".join(NAMES)) -> None:
    rows, faults = [], []
    for name in chosen(names, NAMES, "--workloads"):
        found = [kernels_of(example, (A100, H100)) for example in examples(name)]
        for hardware in (A100, H100):
            each = list(resources(list(dict.fromkeys(kernel for one in found for kernel in one[hardware])), hardware))
            most = (
                max(getattr(one, field) for one in each) for field in ("registers", "spilled_bytes", "shared_bytes")
            )
            on_cores = f"{sum(one.uses_tensor_cores for one in each)} of {sum(one.has_dot for one in each)}"
            rows.append([name, f"sm_{hardware.capability}", str(len(each)), *map(str, most), on_cores])
            faults += (f"{name}, sm_{hardware.capability}: {one}" for one in each if not one.is_sound(hardware))
    header = [
        "Workload",
        "GPU",
        "Kernels",
        "Most registers",
        "Spilled bytes",
        "Most shared bytes",
        "Products on tensor cores",
    ]
    print(markdown_table(header, rows, text_columns=2), *faults, sep="\n")
    raise typer.Exit(bool(faults))


if __name__ == "__main__":
    typer.run(main)
