"""The types of element that a package can take, give or hold, by the names that torch and NumPy share."""

from __future__ import annotations

from typing import Any, NamedTuple


class Dtype(NamedTuple):
    name: str
    code: int
    """As in `codegen/kernels/lampwork.h`."""
    tag: str
    """As in safetensors, which has no complex128."""

    @property
    def size(self) -> int:
        return self.code & 0xFF


_FAMILIES = [("uint", "U", (1, 2, 4, 8)), ("int", "I", (1, 2, 4, 8)), ("float", "F", (2, 4, 8)), ("bfloat", "BF", (2,))]

DTYPES = {
    "bool": Dtype("bool", 1, "BOOL"),
    **{
        f"{name}{8 * size}": Dtype(f"{name}{8 * size}", family << 8 | size, f"{tag}{8 * size}")
        for family, (name, tag, sizes) in enumerate([*_FAMILIES, ("complex", "C", (8, 16))], start=1)
        for size in sizes
    },
}
BY_TAG = {dtype.tag: dtype for dtype in DTYPES.values() if dtype.name != "complex128"}


def name_of(dtype: Any) -> str:
    """Of one of torch's or NumPy's."""
    return str(dtype).removeprefix("torch.")
