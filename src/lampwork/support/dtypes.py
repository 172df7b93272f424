"""The types of element that a package can take, give or hold, by the names that torch and NumPy share."""

from __future__ import annotations

from typing import Any, NamedTuple


class Dtype(NamedTuple):
    name: str
    bits: int
    tag: str | None
    """Its name in safetensors, which has no complex128."""
    code: int = 0
    """Its code in `runtime/c/lampwork.h`, or 0 for a type that only weights may have."""


_FAMILIES = [("uint", "U", (1, 2, 4, 8)), ("int", "I", (1, 2, 4, 8)), ("float", "F", (2, 4, 8)), ("bfloat", "BF", (2,))]

DTYPES = {
    "bool": Dtype("bool", 8, "BOOL", 0x001),
    **{
        f"{name}{8 * size}": Dtype(f"{name}{8 * size}", 8 * size, f"{tag}{8 * size}", family << 8 | size)
        for family, (name, tag, sizes) in enumerate(_FAMILIES, start=1)
        for size in sizes
    },
    "complex64": Dtype("complex64", 64, "C64", 0x508),
    "complex128": Dtype("complex128", 128, None, 0x510),
}
"""The types that inputs and outputs may have."""

_SMALL_FLOATS = [
    Dtype("float8_e4m3fn", 8, "F8_E4M3"),
    Dtype("float8_e4m3fnuz", 8, "F8_E4M3FNUZ"),
    Dtype("float8_e5m2", 8, "F8_E5M2"),
    Dtype("float8_e5m2fnuz", 8, "F8_E5M2FNUZ"),
    Dtype("float8_e8m0fnu", 8, "F8_E8M0"),
    # Torch has no element of less than a byte, so it lacks these.
    Dtype("float6_e2m3fn", 6, "F6_E2M3"),
    Dtype("float6_e3m2fn", 6, "F6_E3M2"),
    Dtype("float4_e2m1fn", 4, "F4"),
]
FLOAT4_PAIR = Dtype("float4_e2m1fn_x2", 8, "F4")
"""Torch's element is two neighbours along the last dimension, where safetensors counts each."""

BY_TAG = {dtype.tag: dtype for dtype in (*DTYPES.values(), *_SMALL_FLOATS) if dtype.tag}
WEIGHT_DTYPES = {dtype.name: dtype for dtype in (*BY_TAG.values(), FLOAT4_PAIR)}


def name_of(dtype: Any) -> str:
    """The name of a dtype of torch's or NumPy's."""
    return str(dtype).removeprefix("torch.")
