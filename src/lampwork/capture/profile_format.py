"""Profiles as JSON. `docs/profiles.md` describes the format. What is read may have come from anyone."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lampwork.capture.profile import FunctionProfile, Profile
from lampwork.compat.size_records import Outside, Sizes

VERSION = 1


class DamagedProfile(Exception):
    pass


class NewerProfile(Exception):
    pass


def encode_profile(profile: Profile) -> bytes:
    functions = [
        {
            "name": function.name,
            "file": function.file,
            "line": function.line,
            "content_hash": function.content_hash,
            "sources": {name: _encode_sizes(sizes) for name, sizes in function.records.items()},
        }
        for function in profile.records.values()
    ]
    return json.dumps({"version": VERSION, "functions": functions}).encode()


def decode_profile(text: bytes) -> Profile:
    try:
        document = json.loads(text)
        if _of_type(document["version"], int) > VERSION:
            raise NewerProfile
        return Profile().updated(map(_decode_function, _of_type(document["functions"], list)))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedProfile from error


def encode_seen(seen: Mapping[str, Sizes]) -> list[Any]:
    """What one trace saw, to be kept with its graph. Layers repeat their sizes, and a warm start reads each once."""
    groups = defaultdict(list)
    for name, sizes in seen.items():
        groups[sizes].append(name)
    return [[_encode_sizes(sizes), names] for sizes, names in groups.items()]


def decode_seen(groups: list[Any]) -> dict[str, Sizes]:
    seen: dict[str, Sizes] = {}
    for sizes, names in groups:
        seen.update(dict.fromkeys(names, _decode_sizes(sizes)))
    return seen


def _decode_function(function: Any) -> FunctionProfile:
    name, file, content_hash = (_of_type(function[key], str) for key in ("name", "file", "content_hash"))
    records = {source: _decode_sizes(sizes) for source, sizes in _of_type(function["sources"], dict).items()}
    return FunctionProfile(name, file, _of_type(function["line"], int), content_hash, records)


def _encode_sizes(sizes: Sizes) -> dict[str, Any]:
    if not sizes.is_tensor:
        return {"scalar": sizes.scalar}
    stride = sizes.layout and [{"outside": step.dim} if isinstance(step, Outside) else step for step in sizes.layout]
    return {"size": sizes.size, "stride": stride}


def _decode_sizes(record: Any) -> Sizes:
    if "scalar" in record:
        scalar = _of_type(record["scalar"], int, float, type(None))
        if isinstance(scalar, float) and not math.isfinite(scalar):
            raise ValueError("a number that JSON does not have")
        return Sizes(False, scalar=scalar)
    size, stride = (_of_type(record[key], list, type(None)) for key in ("size", "stride"))
    sizes = Sizes(
        True,
        None if size is None else tuple(_of_type(length, int, type(None)) for length in size),
        None if stride is None else tuple(map(_decode_step, stride)),
    )
    # Working the strides out also fails on those that refer to each other, or to a dimension that is not there.
    if stride is not None and len(sizes.stride or ()) != len(size):
        raise ValueError("sizes and strides of different ranks")
    return sizes


def _decode_step(step: Any) -> Any:
    return Outside(_of_type(step["outside"], int)) if isinstance(step, dict) else _of_type(step, int, type(None))


def _of_type(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"unexpected {type(value).__name__}")
    return value
