"""How types, numbers, sizes and blocks are written in Triton."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence

import torch

from lampwork.ir.primitives import HALVES
from lampwork.ir.sizes import Atom, Axis, Maximum, Size, Symbol, at_most, show

TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.bool: "tl.int1",
}
POINTERS = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*u8",
}
DOWN, ACROSS = "[:, None]", "[None, :]"
"""They make a column and a row of a vector."""


def full(number: bool | int | float, dtype: torch.dtype, shape: Sequence[int] = ()) -> str:
    if dtype in HALVES:
        return f"{full(number, torch.float32, shape)}.to({TYPES[dtype]})"
    if number == 0 and math.copysign(1, number) < 0:  # Triton would drop the sign
        bits = torch.int32 if dtype == torch.float32 else torch.int64
        return f"{full(torch.iinfo(bits).min, bits, shape)}.to({TYPES[dtype]}, bitcast=True)"
    literal = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({list(shape)}, {literal}, {TYPES[dtype]})"


def parse_number(literal: str) -> bool | int | float:
    return float(literal) if literal in ("inf", "-inf", "nan") else ast.literal_eval(literal)


def all_of(*conditions: str | None) -> str | None:
    """None stands for true."""
    return " & ".join(dict.fromkeys(filter(None, conditions))) or None


def load(pointer: str, mask: str | None, other: str = "0") -> str:
    return f"tl.load({pointer}, {mask}, other={other})" if mask else f"tl.load({pointer})"


def store(pointer: str, value: str, mask: str | None) -> str:
    return f"tl.store({pointer}, {value}{f', {mask}' if mask else ''})"


class Code:
    """The body of a kernel. An expression that is in scope already is not written again."""

    def __init__(self, is_wide: bool) -> None:
        self.is_wide = is_wide
        """Whether addresses may need 64 bits."""
        self.lines: list[str] = []
        self.early_lines = 0
        """How many of them use no result of an earlier kernel, and so may run before it has ended."""
        self.symbols: set[Symbol] = set()
        self.axes: dict[Axis, str] = {}
        """The variable that holds each coordinate."""
        self.known: ChainMap[Hashable, str] = ChainMap()
        self._numbers = itertools.count()

    def line(self, *lines: str) -> None:
        self.lines += ("    " * len(self.known.maps) + line for line in lines)

    def variable(self, expression: str, stem: str = "v") -> str:
        """One that may be assigned to again."""
        self.line(f"{(name := self.new_name(stem))} = {expression}")
        return name

    def new_name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def let(self, expression: str, stem: str = "v") -> str:
        if expression.isidentifier():
            return expression
        if expression not in self.known:
            self.known[expression] = self.variable(expression, stem)
        return self.known[expression]

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def index(self, expression: str) -> str:
        """A program's number, a loop's counter or a range, in the type of addresses."""
        return f"tl.cast({expression}, {'tl.int64' if self.is_wide else 'tl.int32'})"

    def size(self, size: Size, as_int64: bool = False) -> str:
        def spell(atom: Atom) -> str:
            if isinstance(atom, Symbol):
                self.symbols.add(atom)
                return atom.name
            if isinstance(atom, Axis):
                return self.let(f"{self.axes[atom]}.to(tl.int64)", "i") if as_int64 else self.axes[atom]
            first, second = (self.size(operand, as_int64) for operand in atom.operands)
            if isinstance(atom, Maximum):
                return self.let(f"tl.maximum({first}, {second})", "i")
            if at_most(0, atom.operands[0]) and at_most(0, atom.operands[1]):
                return self.let(f"{first} // {second}", "i")
            return self.let(f"floor_quotient({first}, {second})", "i")

        text = show(size, spell)
        return text if text.isidentifier() or text.isdigit() else f"({text})"

    def below(self, index: str, limit: Size, block: int) -> str | None:
        """The mask of the last block, if that can be short."""
        return (
            None if isinstance(limit, int) and limit % block == 0 else self.let(f"{index} < {self.size(limit)}", "mask")
        )
