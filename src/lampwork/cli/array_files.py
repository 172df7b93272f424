"""Arrays in `.npy`, `.npz` and safetensors files. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lampwork.cli.terminal import BadInput, refusing
from lampwork.store.files import write_by_rename
from lampwork.support.safetensors import TensorInfo, lay_out, read_places

_SUFFIXES = (".npy", ".npz", ".safetensors")


def read(path: Path) -> list[tuple[str | None, Any]]:
    """Each array, with its name if it was saved under one."""
    _check_suffix(path)
    with path.open("rb") as file, refusing(f"{path} is not a {path.suffix} file of numbers that can be read"):
        if path.suffix == ".safetensors":
            content = bytearray(file.read())
            return [(name, _array_at(place, content)) for name, place in read_places(memoryview(content)).items()]
        if path.suffix == ".npy":
            return [(None, np.lib.format.read_array(file, allow_pickle=False))]
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return [(None if re.fullmatch(r"arr_\d+", name) else name, arrays[name]) for name in arrays]


def check_writable(path: Path, count: int) -> None:
    _check_suffix(path)
    if path.suffix == ".npy" and count != 1:
        raise BadInput(f"a .npy file holds one array, and there are {count}; use .npz or .safetensors")


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    if path.suffix == ".safetensors":
        header, places = lay_out({name: TensorInfo.of(array) for name, array in arrays.items()})
        content.writelines([header, *(arrays[name].tobytes() for name in places)])
    elif any(array.dtype.name == "bfloat16" for array in arrays.values()):
        raise BadInput(f"a {path.suffix} file cannot say that an array is bfloat16; use .safetensors")
    elif path.suffix == ".npy":
        np.save(content, *arrays.values())
    else:
        np.savez(content, **arrays)
    write_by_rename(path, content.getvalue(), path.with_name(f".{os.urandom(8).hex()}.partial"))


def _check_suffix(path: Path) -> None:
    if path.suffix not in _SUFFIXES:
        raise BadInput(f"{path} must end in .npy, .npz or .safetensors")


def _array_at(place: TensorInfo, content: bytearray) -> Any:
    if place.dtype.name == "bfloat16":
        with contextlib.suppress(ImportError):  # without it, NumPy's error names the dtype
            __import__("ml_dtypes")
    return np.frombuffer(content[place.start : place.start + place.size], place.dtype.name).reshape(place.shape)
