"""The sizes of sources as JSON, for a profile and for a stored graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lampwork.frontend.dynamo.size_records import Outside, Sizes


def encode_seen(seen: Mapping[str, Sizes]) -> list[Any]:
    """What one trace saw, to be kept with its graph. Layers repeat their sizes, and a warm start reads each once."""
    groups = defaultdict(list)
    for name, sizes in seen.items():
        groups[sizes].append(name)
    return [[encode_sizes(sizes), names] for sizes, names in groups.items()]


def decode_seen(groups: list[Any]) -> dict[str, Sizes]:
    seen: dict[str, Sizes] = {}
    for sizes, names in groups:
        seen.update(dict.fromkeys(names, decode_sizes(sizes)))
    return seen


def encode_sizes(sizes: Sizes) -> dict[str, Any]:
    if not sizes.is_tensor:
        return {"scalar": sizes.scalar}
    stride = sizes.layout and [{"outside": step.dim} if isinstance(step, Outside) else step for step in sizes.layout]
    return {"size": sizes.size, "stride": stride}


def decode_sizes(record: Any) -> Sizes:
    if "scalar" in record:
        scalar = of_type(record["scalar"], int, float, type(None))
        if isinstance(scalar, float) and not math.isfinite(scalar):
            raise ValueError("a number that JSON does not have")
        return Sizes(False, scalar=scalar)
    size, stride = (of_type(record[key], list, type(None)) for key in ("size", "stride"))
    sizes = Sizes(
        True,
        None if size is None else tuple(of_type(length, int, type(None)) for length in size),
        None if stride is None else tuple(map(_decode_step, stride)),
    )
    # Working the strides out also fails on those that refer to each other, or to a dimension that is not there.
    if stride is not None and len(sizes.stride or ()) != len(size):
        raise ValueError("sizes and strides of different ranks")
    return sizes


def _decode_step(step: Any) -> Any:
    return Outside(of_type(step["outside"], int)) if isinstance(step, dict) else of_type(step, int, type(None))


def of_type(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"unexpected {type(value).__name__}")
    return value
