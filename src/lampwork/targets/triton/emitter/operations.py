"""The primitives and reductions in Triton."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lampwork.ir.primitives import FLOATS, INTEGERS
from lampwork.targets.triton.emitter.syntax import TYPES

_COMMON = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "abs": "tl.abs({})",
    "select": "tl.where({}, {}, {})",
    "maximum": "greater({}, {})",
    "minimum": "lesser({}, {})",
}
_FLOAT64 = _COMMON | {
    "div": "{} / {}",
    "neg": "{} * -1.0",  # Triton's own subtracts from zero, which loses the sign of a zero
    "fma": "tl.fma({}, {}, {})",
    "round": "libdevice.rint({})",
    "sigmoid": "1.0 / (1.0 + libdevice.exp(-{}))",
}
_FLOAT32 = _FLOAT64 | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # the plain ones are approximate
_INTEGER = _COMMON | {"neg": "-{}", "not": "-{} - 1"}
_BOOL = _COMMON | {
    **dict.fromkeys(("add", "maximum"), "{} | {}"),
    **dict.fromkeys(("mul", "minimum"), "{} & {}"),
    "not": "{} == 0",
}


def apply(primitive: str, source: torch.dtype, result: torch.dtype, operands: Sequence[str]) -> str:
    """`source` is the dtype of the last operand."""
    if primitive == "cast":
        return cast(operands[0], source, result)
    if primitive == "bitcast":
        return f"{operands[0]}.to({TYPES[result]}, bitcast=True)"
    table = _BOOL if source == torch.bool else _INTEGER if source in INTEGERS else _FLOAT32
    if template := (_FLOAT64 if source == torch.float64 else table).get(primitive):
        return template.format(*operands)
    if source in INTEGERS:
        return f"{primitive}({', '.join(f'{one}.to(tl.int64)' for one in operands)}).to({TYPES[result]})"
    return f"libdevice.{primitive}({', '.join(operands)})"


def cast(value: str, source: torch.dtype, result: torch.dtype) -> str:
    if source == result:
        return value
    if result == torch.bool:
        return f"{value} != 0"
    if source in FLOATS and result in INTEGERS and result.itemsize < 4:  # it wraps, as torch's does
        value = f"{value}.to(tl.int64)"
    return f"{value}.to({TYPES[result]})"


def combining_function(primitive: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "either" if primitive in ("add", "maximum") else "both"
    return {"add": "add", "mul": "multiply", "maximum": "greater", "minimum": "lesser"}[primitive]


def identity(primitive: str, dtype: torch.dtype) -> int | float:
    """The value that a combining primitive leaves its other operand alone for."""
    if primitive in ("add", "mul") or dtype == torch.bool:
        return int(primitive in ("mul", "minimum"))
    if dtype in FLOATS:
        return -math.inf if primitive == "maximum" else math.inf
    return torch.iinfo(dtype).min if primitive == "maximum" else torch.iinfo(dtype).max
