"""Functions that kernels call. This file is never imported: each is copied into the source that names it."""

import triton
import triton.language as tl

# ---- what reductions and scans combine with


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def lesser(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def both(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@triton.jit
def first_greatest(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tensor:
    is_tie = (a == b) | ((a != a) & (b != b))
    wins = tl.where(is_tie, at_a < at_b, (a > b) | (a != a))
    return tl.where(wins, a, b), tl.where(wins, at_a, at_b)


@triton.jit
def first_least(a: tl.tensor, at_a: tl.tensor, b: tl.tensor, at_b: tl.tensor) -> tl.tensor:
    is_tie = (a == b) | ((a != a) & (b != b))
    wins = tl.where(is_tie, at_a < at_b, (a < b) | (a != a))
    return tl.where(wins, a, b), tl.where(wins, at_a, at_b)


# ---- integers. Triton's own division rounds towards zero


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    is_trivial = (b == 0) | (b == -1)
    return tl.where(is_trivial, a * b, a // tl.where(is_trivial, 1, b))


@triton.jit
def floor_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rounded = a // b
    return tl.where((rounded * b != a) & ((a < 0) != (b < 0)), rounded - 1, rounded)


@triton.jit
def integer_pow(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    power = base * 0 + exponent * 0 + 1
    square = base * power
    for bit in range(63):
        power = tl.where(((exponent >> bit) & 1) != 0, power * square, power)
        square *= square
    return tl.where((exponent < 0) & (base != 1) & (base != -1), 0, power)


@triton.jit
def shift_left(a: tl.tensor, by: tl.tensor) -> tl.tensor:
    return tl.where((by >= 0) & (by < 64), a << (by & 63), 0)


@triton.jit
def shift_right(a: tl.tensor, by: tl.tensor) -> tl.tensor:
    return a >> tl.where((by >= 0) & (by < 64), by, 63)


# ---- products


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


# ---- attention


@triton.jit
def offset_at(offsets: tl.tensor, number: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where a packed sequence starts, within the tokens whatever the offsets say. One more has the padding."""
    offset = tl.load(offsets + number, (number > 0) & (number <= sequences), other=0)
    return tl.where(number > sequences, tokens, tl.minimum(tl.maximum(offset, 0), tokens)).to(tl.int32)
