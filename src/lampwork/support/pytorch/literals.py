"""Constants as JSON values. An int, a string or None stands for itself, and anything else is a tagged tuple."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch

Literal = Any
"""Nested tuples of ints, strings and None: hashable, and what JSON gives back once its lists are tuples."""

NUMPY_SCALARS = (
    numpy.float64,
    numpy.float32,
    numpy.float16,
    numpy.int64,
    numpy.int32,
    numpy.int16,
    numpy.int8,
    numpy.uint8,
)
_PLAIN = (int, str, type(None))
_COLLECTIONS: dict[type, str] = {tuple: "tuple", list: "list", torch.Size: "size", set: "set", frozenset: "frozenset"}
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)

_DECODERS: dict[str, Callable[..., Any]] = {
    **{tag: (lambda *items, kind=kind: kind(items)) for kind, tag in _COLLECTIONS.items()},
    "bool": bool,
    "float": float.fromhex,
    "complex": complex,
    "bytes": bytes.fromhex,
    "slice": slice,
    "range": range,
    "ellipsis": lambda: ...,
    "device": torch.device,
    "numpy": lambda name, number: numpy.dtype(name).type(number),
    "torch": lambda name: getattr(torch, name),
}


def encode(value: Any) -> Literal:
    """Equal results mean values that no program can tell apart: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is bool:
        return "bool", int(value)
    if kind is float or kind is bytes:
        return kind.__name__, value.hex()
    if kind is complex:
        return "complex", encode(value.real), encode(value.imag)
    if kind in _COLLECTIONS:
        items = map(encode, value)
        return _COLLECTIONS[kind], *(sorted(items, key=repr) if kind in (set, frozenset) else items)
    if kind is slice or kind is range:
        return kind.__name__, encode(value.start), encode(value.stop), encode(value.step)
    if kind is torch.device:
        return "device", str(value)
    if kind in _NAMED_IN_TORCH:
        return "torch", str(value).removeprefix("torch.")
    if kind in NUMPY_SCALARS:
        return "numpy", kind.__name__, encode(value.item())
    if value is ...:
        return ("ellipsis",)
    raise Inexpressible(f"it depends on the value of a {kind.__qualname__}")


def decode(literal: Literal) -> Any:
    if type(literal) is not tuple:
        return literal
    tag, *parts = literal
    return _DECODERS[tag](*map(decode, parts))


def from_json(value: Any) -> Literal:
    """JSON gives lists back for tuples."""
    if type(value) is list or type(value) is tuple:
        return tuple([item if type(item) in _PLAIN else from_json(item) for item in value])
    return value


def is_literal(value: Any) -> bool:
    try:
        encode(value)
    except Inexpressible:
        return False
    return True


def is_immutable(value: Any) -> bool:
    return type(value) not in (list, set) and (type(value) is not tuple or all(map(is_immutable, value)))


class Inexpressible(Exception):
    """A trace holds something that an entry has no words for."""
