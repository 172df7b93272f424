"""Safetensors headers. The library can neither write into a zip nor map part of a file, and the format is short."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lampwork.support.bounded_json import LARGEST_MANIFEST, parse_json
from lampwork.support.dtypes import BY_TAG, FLOAT4_PAIR, WEIGHT_DTYPES, Dtype, name_of
from lampwork.support.errors import PackageError

_LENGTH = struct.Struct("<Q")
_CACHE_LINE = 64


class TensorInfo(NamedTuple):
    dtype: Dtype
    shape: tuple[int, ...]
    start: int = 0

    @classmethod
    def of(cls, tensor: Any) -> TensorInfo:
        return cls(WEIGHT_DTYPES[name_of(tensor.dtype)], tuple(tensor.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8


def can_hold(tensor: Any) -> bool:
    dtype = WEIGHT_DTYPES.get(name_of(tensor.dtype))
    return dtype is not None and (dtype != FLOAT4_PAIR or tensor.ndim > 0)


def lay_out(weights: Mapping[str, TensorInfo]) -> tuple[bytes, dict[str, TensorInfo]]:
    """The header, and each weight's place, in their order. The format allows no gaps, so order is what aligns them."""
    entries, end = {}, 0
    for name, (dtype, shape, _) in sorted(weights.items(), key=lambda item: -math.gcd(item[1].size, _CACHE_LINE)):
        if dtype == FLOAT4_PAIR:
            shape = (*shape[:-1], 2 * shape[-1])
        entries[name] = {"dtype": dtype.tag, "shape": shape, "data_offsets": [end, end := end + weights[name].size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _CACHE_LINE)
    header = _LENGTH.pack(len(text)) + text
    return header, _places(entries, len(header))


def contents(header: bytes, tensors: Iterable[Any]) -> Iterator[Any]:
    """Buffers that make the file, from torch's tensors in the order of their places."""
    yield header
    yield from (as_bytes(tensor) for tensor in tensors if tensor.numel())


def as_bytes(tensor: Any) -> Any:
    """A NumPy array of one of torch's tensors, in row-major order."""
    import torch

    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def read_places(member: memoryview) -> dict[str, TensorInfo]:
    (length,) = _LENGTH.unpack_from(member)
    entries = parse_json(bytes(member[_LENGTH.size :][: min(length, LARGEST_MANIFEST + 1)]))
    places = _places(entries, _LENGTH.size + length)
    spans = sorted((place.start, place.start + place.size) for place in places.values())
    starts, ends = [start for start, _ in spans], [end for _, end in spans]
    if [*starts, len(member)] != [_LENGTH.size + length, *ends] or any(end < start for start, end in spans):
        raise PackageError("its weights do not fill their member end to end")
    return places


def _places(entries: Mapping[str, Any], first: int) -> dict[str, TensorInfo]:
    return {name: _place(name, entry, first) for name, entry in entries.items() if name != "__metadata__"}


def _place(name: str, entry: Mapping[str, Any], first: int) -> TensorInfo:
    if (dtype := BY_TAG.get(entry["dtype"])) is None:
        raise PackageError(f"its weight {name} has the dtype {entry['dtype']!r}, which this Lampwork does not know")
    shape = tuple(entry["shape"])
    if dtype.tag == FLOAT4_PAIR.tag and shape and shape[-1] % 2 == 0:
        dtype, shape = FLOAT4_PAIR, (*shape[:-1], shape[-1] // 2)
    return TensorInfo(dtype, shape, first + entry["data_offsets"][0])
