"""Torch traces as if no dynamic size were below 2, and adds no guard where it relies on that. This finds where."""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from lampwork.frontend.aten.fake_run import example_of
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.patches import patched

_ASSUMED = 2
_LARGER_SIZES = tuple(map(sympy.Integer, (_ASSUMED, _ASSUMED + 1, 2**20)))


COMPARISONS = "lampwork_comparisons"
"""The key of an exported graph's `meta` that holds the comparisons of sizes that the model's Python made."""

_RELATIONS = {f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TORCHS_MACHINERY = re.compile(re.escape(torch.__path__[0]) + "/(?!nn/)")


class SizeComparison(NamedTuple):
    relation: Callable[[Any, Any], Any]
    left: torch.SymInt
    right: torch.SymInt | int


@contextlib.contextmanager
def noting_comparisons() -> Iterator[list[SizeComparison]]:
    """Such as `if len(x) == 1`, which torch answers from its assumption and leaves no trace of."""
    found: list[SizeComparison] = []

    def noting(name: str) -> Callable[..., Any]:
        original = getattr(torch.SymInt, name)

        def compare(size: torch.SymInt, *other: Any) -> Any:
            is_models = not _TORCHS_MACHINERY.match(sys._getframe(1).f_code.co_filename)
            if is_models and all(isinstance(one, int | torch.SymInt) for one in other):
                found.append(SizeComparison(_RELATIONS.get(name, operator.ne), size, *(other or [0])))
            return original(size, *other)

        return compare

    with patched(torch.SymInt, **{name: noting(name) for name in (*_RELATIONS, "__bool__")}):
        yield found


def _raise_floors(found: dict[Any, int], comparison: SizeComparison) -> None:
    """Raises the least values of symbols until a comparison has its traced result at every size that is left."""
    relation, left, right = comparison
    shape_env = left.node.shape_env
    sides = [
        shape_env.replace(one.node.expr) if isinstance(one, torch.SymInt) else sympy.Integer(one)
        for one in (left, right)
    ]
    symbols = sorted(sides[0].free_symbols | sides[1].free_symbols, key=str)
    hints = shape_env.backed_var_to_val
    if not (symbols and hints.keys() >= set(symbols)):
        return

    def at(values: Sequence[Any]) -> bool | None:
        with contextlib.suppress(ZeroDivisionError, TypeError):
            return bool(relation(*(int(side.xreplace(dict(zip(symbols, values, strict=True)))) for side in sides)))
        return None

    # One that does not come out the same for all larger sizes has left a guard, which the package checks.
    traced = at([hints[symbol] for symbol in symbols])
    if any(at(values) != traced for values in itertools.product(_LARGER_SIZES, repeat=len(symbols))):
        return
    for values in itertools.product(*([hints[symbol], sympy.S.One, sympy.S.Zero] for symbol in symbols)):
        small = [(value, symbol) for value, symbol in zip(values, symbols, strict=True) if value < _ASSUMED]
        if small and all(value >= found.get(symbol, 0) for value, symbol in small) and at(values) != traced:
            value, symbol = min(small, key=operator.itemgetter(0))
            found[symbol] = int(value) + 1


def floors(nodes: Iterable[fx.Node], comparisons: Iterable[SizeComparison]) -> dict[Any, int]:
    """For some symbols, the least value at which the model does what it was traced to."""
    found: dict[Any, int] = {}
    for comparison in comparisons:
        _raise_floors(found, comparison)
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
