"""A launch as Triton source: one kernel, or where its rows vary, one for few and one for many."""

from __future__ import annotations

import ast
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from lampwork.ir import kernel
from lampwork.ir.kernel import Launch
from lampwork.ir.sizes import Size, Symbol, estimate, maximum, minimum, product
from lampwork.schedule.nests import nests
from lampwork.targets.triton.attention_launches import Shapes
from lampwork.targets.triton.emitter import attention, loops, products, syntax
from lampwork.targets.triton.emitter.loops import Body
from lampwork.targets.triton.emitter.syntax import Code
from lampwork.targets.triton.hardware import Hardware

HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
"""
_LARGEST_NARROW_COUNT = (1 << 31) - (1 << 20)
_MOST_OF_FEW_ROWS, _FEW_ROWS, _MANY_ROWS = 128, 32, 2048


class KernelSource(NamedTuple):
    name: str
    function: str
    parameters: tuple[str, ...]
    is_aligned: tuple[bool, ...]
    warps: int
    stages: int
    contracts: bool
    """Whether a product and a sum may become one instruction where the source does not say so."""

    @property
    def module(self) -> str:
        return as_module([self.function])


class Written(NamedTuple):
    variants: tuple[KernelSource, ...]
    choice: Size
    """Which of them a call takes."""
    programs: Size
    symbols: tuple[Symbol, ...]
    """Its parameters after the buffers. Those of a check then end with the flag and the check's number."""


def as_module(functions: Sequence[str]) -> str:
    named = set(re.findall(r"(?<![.\w])\w+", "".join(functions)))
    return "\n\n".join([HEADER, *(text for name, text in _device_functions().items() if name in named), *functions])


@functools.cache
def _device_functions() -> dict[str, str]:
    lines = (text := Path(__file__).with_name("device_functions.py").read_text("utf-8")).splitlines(keepends=True)
    functions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    return {one.name: "".join(lines[one.decorator_list[0].lineno - 1 : one.end_lineno]) for one in functions}


class KernelWriter:
    def __init__(
        self, hardware: Hardware, is_deterministic: bool, unaligned: Callable[[Launch], Sequence[bool]]
    ) -> None:
        self.hardware, self.is_deterministic, self.unaligned = hardware, is_deterministic, unaligned
        self._write = functools.cache(self._write_new)

    def write(self, launch: Launch) -> Written:
        counts = [buffer.elements for buffer in launch.buffers]
        if isinstance(launch.kernel, kernel.Loops):
            counts += (product(axis.extent for axis in nest) for nest in nests(launch.kernel))
        is_wide = not all(isinstance(count, int) and count <= _LARGEST_NARROW_COUNT for count in counts)
        buffers = tuple(zip((buffer.dtype for buffer in launch.buffers), self.unaligned(launch), strict=True))
        return self._write(launch.kernel, buffers, is_wide, launch.check is not None)

    def _write_new(
        self, body: kernel.Kernel, buffers: tuple[tuple[torch.dtype, bool], ...], is_wide: bool, is_check: bool
    ) -> Written:
        bodies, choice = self._bodies(body, is_wide)
        symbols = tuple(sorted(set().union(*(one.code.symbols for one in bodies))))
        parameters = {
            f"p{n}": (syntax.POINTERS[dtype], not is_unaligned) for n, (dtype, is_unaligned) in enumerate(buffers)
        }
        parameters |= {symbol.name: ("i64", False) for symbol in symbols}
        parameters |= {"flag": ("*i64", False), "failure": ("i64", False)} if is_check else {}
        kind = "check" if is_check else type(body).__name__.lower()
        variants = tuple(self._source(kind, one, parameters, isinstance(body, kernel.Attention)) for one in bodies)
        return Written(
            variants, choice, bodies[0].programs + choice * (bodies[-1].programs - bodies[0].programs), symbols
        )

    def _bodies(self, body: kernel.Kernel, is_wide: bool) -> tuple[list[Body], Size]:
        if isinstance(body, kernel.Loops):
            return [loops.write_loops(Code(is_wide), body, self.hardware, self.is_deterministic)], 0
        write: Callable[[Code, int], Body]
        if isinstance(body, kernel.Attention):
            rows = Shapes.of(body).queries * Shapes.of(body).group
            write = lambda code, expected: attention.write_attention(code, body, expected, self.hardware)  # noqa: E731
        else:
            assert isinstance(body, kernel.Matmul | kernel.Convolution)
            rows = (problem := products.describe(body)).rows
            write = lambda code, expected: products.write_product(code, problem, expected, self.hardware)  # noqa: E731
        if isinstance(rows, int):
            return [write(Code(is_wide), rows)], 0
        traced = estimate(rows)
        regimes = (traced, _MANY_ROWS) if traced <= _MOST_OF_FEW_ROWS else (_FEW_ROWS, traced)
        return [write(Code(is_wide), expected) for expected in regimes], minimum(
            maximum(rows - _MOST_OF_FEW_ROWS, 0), 1
        )

    def _source(self, kind: str, body: Body, parameters: dict[str, tuple[str, bool]], contracts: bool) -> KernelSource:
        # The next kernel may start once this one runs, and waits in the same way until this one has ended.
        ordering = ["    gdc_wait()", "    gdc_launch_dependents()"] * self.hardware.starts_kernels_early
        lines, early = body.code.lines, body.code.early_lines
        text = "\n".join([f"({', '.join(parameters)}):", *lines[:early], *ordering, *lines[early:], ""])
        types, is_aligned = (tuple(one[n] for one in parameters.values()) for n in (0, 1))
        settings = types, is_aligned, body.tile.warps, body.tile.stages, contracts
        name = f"lw_{kind}_{hashlib.sha256(repr((text, settings)).encode()).hexdigest()[:8]}"
        return KernelSource(name, f"@triton.jit\ndef {name}{text}", *settings)  # type: ignore[arg-type]
