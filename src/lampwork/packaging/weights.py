"""The weights of a loaded package: where each lies, and what replaces one."""

from __future__ import annotations

import ctypes
import mmap
import sys
from array import array
from collections.abc import Collection, Mapping
from typing import Any

from lampwork.packaging import arrays
from lampwork.packaging.invocation import Weights
from lampwork.runtime import quantizer
from lampwork.runtime.blocks import Block, lay_out, prefer_huge_pages
from lampwork.runtime.library import Library
from lampwork.support.cores import usable_cores
from lampwork.support.dtypes import WEIGHT_DTYPES, name_of
from lampwork.support.safetensors import TensorInfo, read_places

Weight = tuple[TensorInfo, int, Any]
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # Python names it from 3.13 on


def map_weights(manifest: Mapping[str, Any], mapped: memoryview) -> Weights:
    """Those that the file leaves out start as zeros, and take no memory until they are written."""
    first = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
    weights: Weights = {name: (place, first + place.start, mapped) for name, place in read_places(mapped).items()}
    absent = {
        name: TensorInfo(WEIGHT_DTYPES[dtype], tuple(shape))
        for name, (dtype, shape) in manifest.get("zeros", {}).items()
    }
    return weights | zeros(absent)


def zeros(infos: Mapping[str, TensorInfo]) -> Weights:
    offsets, size = lay_out(place.size for place in infos.values())
    try:
        memory = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise MemoryError(f"cannot map {size} bytes for the package's buffers: {error.strerror}") from None
    prefer_huge_pages(memory)  # a cache of keys is read through at every step
    first = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return {name: (infos[name], first + offset, memory) for name, offset in zip(infos, offsets, strict=True)}


def copies(weights: Weights, blank: Collection[str] = ()) -> Weights:
    """Those that are `blank` are known to be zeros, so their copies take no memory until they are written."""
    made = zeros({name: info for name, (info, _, _) in weights.items()})
    for name in weights.keys() - set(blank):
        ctypes.memmove(made[name][1], weights[name][1], weights[name][0].size)
    return made


def copy_of(name: str, given: Any) -> Weight:
    library = arrays.library_of(f"weight {name}", given)
    given = given.detach().cpu() if getattr(given, "is_cuda", False) else given
    copy = library.dense_copy(library.readable(f"weight {name}", given, is_written=False))
    if (dtype := WEIGHT_DTYPES.get(name_of(copy.dtype))) is None:
        raise ValueError(f"weight {name} is {name_of(copy.dtype)}, which a package cannot hold")
    return TensorInfo(dtype, tuple(copy.shape)), library.layout(copy)[0], copy


def quantized(
    name: str, new: Weight, stored: TensorInfo, how: Mapping[str, Any], weights: Weights, library: Library
) -> Weight:
    """The bytes for a quantized weight that is given as floats, or as bytes already. `how` is from the manifest."""
    (dtype, shape, _), address, _ = new
    if dtype.name == "uint8" and shape == stored.shape:
        if ctypes.string_at(address, 4 * len(how["layout"])) != array("i", how["layout"]).tobytes():
            raise ValueError(f"weight {name} is quantized in another format than the package's; give its floats")
        return new
    if dtype.name not in quantizer.TYPES or shape != tuple(how["shape"]):
        raise ValueError(f"weight {name} must be floats of the shape {tuple(how['shape'])}, not {dtype.name} {shape}")
    (offset, *geometry), packed = how["view"], Block(stored.size)
    floats = quantizer.Floats(address + offset * dtype.bits // 8, dtype.name, *geometry)
    scaling = weights[how["scaling"]][1] if how["scaling"] else 0
    quantizer.quantize(library, how["layout"], floats, packed.address, usable_cores(), scaling)
    return stored, packed.address, packed


def have_same_bytes(first: Weight, second: Weight) -> bool:
    size = first[0].size
    return not size or not ctypes.CDLL(None).memcmp(*map(ctypes.c_void_p, (first[1], second[1], size)))
