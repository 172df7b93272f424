"""The primitives and reductions in C, on scalars and on vectors.

A float32 scalar goes through the vector function where there is one, so its bits are the same either way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lampwork.ir.nodes import Reduction
from lampwork.ir.primitives import FLOATS, HALVES, INTEGERS
from lampwork.targets.cpu.emitter.syntax import VALUE_TYPES, VECTOR_SUFFIXES

_OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
}
_SCALAR = _OPERATORS | {
    "select": "{} ? {} : {}",
    "maximum": "{1} > {0} || {1} != {1} ? {1} : {0}",
    "minimum": "{1} < {0} || {1} != {1} ? {1} : {0}",
}
_INTEGER = _SCALAR | {
    "abs": "{0} < 0 ? -{0} : {0}",
    "maximum": "lw_max({}, {})",
    "minimum": "lw_min({}, {})",
    **{name: f"lw_{name}({{}}, {{}})" for name in ("quotient", "integer_pow", "shift_left", "shift_right")},
}
_BOOL = _INTEGER | {"not": "!{}", "mul": "{} & {}"}
_LIBM_NAMES = {"abs": "fabs", "round": "rint"}

_VECTOR_FUNCTIONS = ("exp", "log", "erf", "tanh", "sigmoid", "sin", "cos", "fma")
_EXACT_VECTOR_FUNCTIONS = ("abs", "sqrt", "floor", "ceil", "trunc", "round", "maximum", "minimum", "select")
_MASKS = {
    **{name: _OPERATORS[name] for name in ("and", "or", "xor", "not", "eq", "ne")},
    "add": "{} | {}",
    "maximum": "{} | {}",
    "mul": "{} & {}",
    "minimum": "{} & {}",
    "lt": "~{} & {}",
    "le": "~{} | {}",
    "select": "({0} & {1}) | (~{0} & {2})",
}


def scalar(primitive: str, source: torch.dtype, result: torch.dtype, operands: Sequence[str]) -> str:
    """`source` is the dtype of the last operand. The expression is converted by assigning it."""
    if primitive == "cast":
        if result in HALVES:
            return f"lw_from_{VECTOR_SUFFIXES[result]}(lw_to_{VECTOR_SUFFIXES[result]}({operands[0]}))"
        if result in INTEGERS and source in FLOATS:  # as torch does it, and defined for negative bytes
            return f"({'int32_t' if result.is_signed and result != torch.int64 else 'int64_t'}){operands[0]}"
        return operands[0]
    if primitive == "bitcast":
        return f"LW_BITCAST({VALUE_TYPES[source]}, {VALUE_TYPES[result]}, {operands[0]})"
    table = _BOOL if source == torch.bool else _INTEGER if source in INTEGERS else _SCALAR
    if primitive in table:
        return table[primitive].format(*operands)
    if source == torch.float32 and primitive in _VECTOR_FUNCTIONS:
        return f"lw_{primitive}({', '.join(f'lw_splat({operand})' for operand in operands)})[0]"
    if primitive == "sigmoid":
        return f"1 / (1 + __builtin_exp(-{operands[0]}))"
    suffix = "f" if source == torch.float32 else ""
    return f"__builtin_{_LIBM_NAMES.get(primitive, primitive)}{suffix}({', '.join(operands)})"


def vector(primitive: str, source: torch.dtype, result: torch.dtype, operands: Sequence[str]) -> str | None:
    """The C for a primitive on vectors, or None if its lanes must be computed one by one."""
    if source not in VECTOR_SUFFIXES or result not in VECTOR_SUFFIXES:
        return None
    if primitive == "cast":
        if source == torch.bool:
            return f"(lw_vf)({operands[0]} & (lw_vi)lw_splat(1))"
        if result == torch.bool:
            return f"{operands[0]} != 0.0f"
        return f"lw_round_{VECTOR_SUFFIXES[result]}({operands[0]})" if result in HALVES else operands[0]
    if source == torch.bool:
        return _MASKS[primitive].format(*operands)
    if primitive in _OPERATORS:
        return _OPERATORS[primitive].format(*operands)
    if primitive == "copysign":
        return f"lw_flip_sign(lw_abs({operands[0]}), {operands[1]})"
    if primitive in _VECTOR_FUNCTIONS + _EXACT_VECTOR_FUNCTIONS:
        return f"lw_{primitive}({', '.join(operands)})"
    return None


def is_slow_on_scalars(primitive: str, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and primitive in _VECTOR_FUNCTIONS


def identity(primitive: str, dtype: torch.dtype) -> str:
    """The value that a combining primitive leaves its other operand alone for."""
    if primitive in ("add", "mul"):
        return "0" if primitive == "add" else "1"
    is_maximum = primitive == "maximum"
    if dtype == torch.bool:
        return "0" if is_maximum else "1"
    if dtype in FLOATS:
        return "-__builtin_inf()" if is_maximum else "__builtin_inf()"
    if dtype == torch.uint8:
        return "0" if is_maximum else "UINT8_MAX"
    return f"INT{dtype.itemsize * 8}_{'MIN' if is_maximum else 'MAX'}"


class Accumulator(NamedTuple):
    """A reduction on vectors. `{0}` is the accumulator and `{1}` the next vector."""

    declaration: str
    neutral: str
    update: str
    lanes: str
    """Its value for each lane."""
    total: str


def _wide(update: str) -> Accumulator:
    return Accumulator("lw_wide {0} = lw_wide_zero()", "0", update, "lw_wide_narrow({0})", "lw_wide_total({0})")


def _extreme(name: str, total: str) -> Accumulator:
    neutral = identity(name, torch.float32)
    return Accumulator(f"lw_vf {{0}} = lw_splat({neutral})", neutral, f"lw_{name}({{0}}, {{1}})", "{0}", total)


ACCUMULATORS: dict[tuple[Reduction, torch.dtype], Accumulator] = {
    ("sum", torch.float32): _wide("lw_wide_add({0}, {1})"),
    ("sum_of_squares", torch.float32): _wide("lw_wide_add_square({0}, {1})"),
    ("maximum", torch.float32): _extreme("maximum", "lw_max_lanes({0})"),
    ("minimum", torch.float32): _extreme("minimum", "lw_min_lanes({0})"),
    ("maximum", torch.bool): Accumulator("lw_vi {0} = lw_splat_mask(0)", "0", "{0} | {1}", "{0}", "lw_any({0})"),
    ("minimum", torch.bool): Accumulator("lw_vi {0} = lw_splat_mask(1)", "1", "{0} & {1}", "{0}", "!lw_any(~{0})"),
}
