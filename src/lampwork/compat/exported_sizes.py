"""Torch traces as if no dynamic size were below 2, and adds no guard where it relies on that. This finds where."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from lampwork.compat import aten
from lampwork.compat.aten_walk import example_of

_ASSUMED = 2


def floors(nodes: Iterable[fx.Node]) -> dict[Any, int]:
    """For some symbols, the least value at which the nodes do what they were traced to."""
    found: dict[Any, int] = {}
    for node in nodes:
        for dimension, needed in _needs(node):
            shape = example_of(node.all_input_nodes[0]).shape
            if shape and needed <= _ASSUMED and isinstance(size := shape[dimension], torch.SymInt):
                symbols = size.node.expr.free_symbols
                fitting = (n for n in range(_ASSUMED) if _is_at_least(size.node.expr, n, needed))
                least = next(fitting, _ASSUMED)
                found |= {symbol: max(least, found.get(symbol, 0)) for symbol in symbols}
    return found


def _is_at_least(size: Any, value: int, needed: int) -> bool:
    try:
        result = size.subs(dict.fromkeys(size.free_symbols, value))
    except ZeroDivisionError:
        return False
    return bool(result.is_Integer and result >= needed)


def _needs(node: fx.Node) -> Iterator[tuple[int, int]]:
    """Dimensions of its first argument, each with a length that the node counts on."""
    name = aten.name_of_target(node.target).removeprefix("aten::").removesuffix("_copy").removesuffix("_scatter")
    if not isinstance(node.target, aten.Operator) or not aten.is_built_in(node.target):
        return
    parameters = (one.name for one in node.target._schema.arguments)
    match name, dict(zip(parameters, aten.bind(node.target, node.args, node.kwargs), strict=True)):
        case "squeeze" | "squeeze_", given:
            named = given.get("dim", range(example_of(node.all_input_nodes[0]).dim()))
            yield from ((dimension, _ASSUMED) for dimension in ([named] if isinstance(named, int) else named))
        case "select", {"dim": int(dimension), "index": int(index)}:
            yield dimension, max(index + 1, -index)
        case "slice", {"dim": int(dimension), "start": start, "end": end}:
            yield from ((dimension, abs(bound)) for bound in (start, end) if isinstance(bound, int) and bound)
        case "narrow", {"dim": int(dimension), "start": int(start), "length": int(length)}:
            yield dimension, max(start + length, -start)
        case "topk" | "kthvalue", {"dim": int(dimension), "k": int(count)}:
            yield dimension, count
        case "unfold", {"dimension": int(dimension), "size": int(length)}:
            yield dimension, length
