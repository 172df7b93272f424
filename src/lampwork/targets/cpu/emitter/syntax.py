"""How types, numbers, sizes and blocks are written in C."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

import torch

from lampwork.ir.nodes import SourceLine
from lampwork.ir.primitives import INTEGERS
from lampwork.ir.sizes import Atom, Axis, Maximum, Size, Symbol, as_atom, at_most, show

VALUE_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "float",
    torch.bfloat16: "float",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}
"""A half-precision value is held as the float32 that equals it."""
MEMORY_TYPES = VALUE_TYPES | {torch.float16: "uint16_t", torch.bfloat16: "uint16_t", torch.bool: "uint8_t"}
VECTOR_SUFFIXES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.bool: "bool"}
"""The dtypes that `vector.h` has vectors of."""

_INDENT = "    "
_LONGEST_QUOTATION = 100
_NOT_FINITE = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}


def number(literal: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return literal.lower()
    if dtype in INTEGERS:
        return "INT64_MIN" if ast.literal_eval(literal) == -(2**63) else literal
    return _NOT_FINITE.get(literal, literal)


def size(value: Size, name_axis: Callable[[Axis], str] = lambda axis: f"i{axis.number}") -> str:
    def spell(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return atom.name
        if isinstance(atom, Axis):
            return name_axis(atom)
        first, second = atom.operands
        if isinstance(atom, Maximum):
            return f"lw_max({show(first, spell)}, {show(second, spell)})"
        if at_most(0, first) and at_most(1, second):
            return f"lw_divide({show(first, spell)}, {show(second, spell)})"
        return f"lw_floor_quotient({show(first, spell)}, {show(second, spell)})"

    return show(value, spell)


def factor(value: Size) -> str:
    """A size that may stand beside any operator."""
    return size(value) if as_atom(value) or (isinstance(value, int) and value >= 0) else f"({size(value)})"


def comment(origin: SourceLine | None) -> list[str]:
    """The user's line. Whatever could end the comment, or join it to the next line, is replaced."""
    if origin is None:
        return []
    text = f"{PurePath(origin.file).name}:{origin.line}: {origin.text[:_LONGEST_QUOTATION]}"
    text = re.sub(r"[^ -~]|\\", " ", text).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
    return [f"/* {text} */"]


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0

    def line(self, *lines: str) -> None:
        self.lines += (_INDENT * self.depth + line if line else "" for line in lines)

    @contextlib.contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}" + tail)

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"
