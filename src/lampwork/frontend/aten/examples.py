"""What the examples on a graph's nodes say about sizes, and where its arguments came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, statically_known_true

from lampwork.frontend.aten.fake_run import example_of
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.ir.nodes import SymbolSource
from lampwork.support.pytorch.aten import memory_of

# Dynamo's name for an argument of a whole call, or for a variable of a frame; then what is reached from it.
SOURCE = re.compile(r"L\[(?:'args'\]\[(?P<position>\d+)|(?:'kwargs'\]\[)?'(?P<name>\w+)')\](?P<rest>.*)")
WEIGHT, NAME, CHOICE = "lampwork_weight", "lampwork_name", "lampwork_choice"
"""Keys of a placeholder's `meta`: whether it is a weight, its name, and what is settled about quantizing it."""
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\[('.*?'|\".*?\")\]")


def parameter_of(source: str, parameters: Sequence[str]) -> str | None:
    """The parameter of the compiled function that one of Dynamo's sources starts from."""
    if match := SOURCE.fullmatch(source):
        return match["name"] or dict(enumerate(parameters)).get(int(match["position"]), f"args[{match['position']}]")
    return None


def source_of(placeholder: fx.Node) -> str:
    source = getattr(placeholder, "_dynamo_source", None)
    return "" if source is None else str(source.name)


def is_weight(placeholder: fx.Node) -> bool:
    """A piece's placeholder has no source, and is told."""
    is_member = any(part in source_of(placeholder) for part in ("._parameters[", "._buffers["))
    return bool(placeholder.meta.get(WEIGHT, is_member))


def weight_name(placeholder: fx.Node) -> str:
    """Its name in the state dict of the outermost module that it was reached through."""
    path = ".".join(quoted[1:-1] for quoted in _MEMBER.findall(source_of(placeholder)))
    return str(placeholder.meta.get(NAME, path))


def is_marked_static(placeholder: fx.Node) -> bool:
    """Whether `mark_static_address` has marked the tensor, as transformers does for a static cache."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def symbols_in(example: Any) -> set[Any]:
    return set(free_symbols(example)) if isinstance(example, (Tensor, *SYMBOLIC)) else set()


def depends_on_data(example: Any) -> bool:
    return isinstance(example, (Tensor, *SYMBOLIC)) and bool(free_unbacked_symbols(example))


def as_symbol(example: Any) -> Any:
    """The symbol that an example is, if it is nothing more."""
    return example.node.expr if isinstance(example, torch.SymInt) and example.node.expr.is_Symbol else None


def symbol_sources(placeholders: Sequence[fx.Node]) -> dict[Any, SymbolSource]:
    """For each symbol, the first argument whose value, size or stride it is."""
    found: dict[Any, SymbolSource] = {}
    for position, example in enumerate(map(example_of, placeholders)):
        numbers = [(example, SymbolSource(position, "value"))]
        if isinstance(example, Tensor) and example.layout == torch.strided and not example.is_nested:
            numbers += [(size, SymbolSource(position, "size", n)) for n, size in enumerate(example.shape)]
            numbers += [(step, SymbolSource(position, "stride", n)) for n, step in enumerate(example.stride())]
        for number, source in numbers:
            if (symbol := as_symbol(number)) is not None:
                found.setdefault(symbol, source)
    return found


def summary(example: Any) -> Any:
    """A key that is equal for examples that a backend could not tell apart."""
    if isinstance(example, SYMBOLIC):
        return type(example), example.node.expr
    if not isinstance(example, Tensor) or example.layout != torch.strided or example.is_nested:
        return object()
    sizes = tuple(map(str, (*example.shape, *example.stride(), example.storage_offset())))
    flags = example.requires_grad, example.is_conj(), example.is_neg(), str(getattr(example, "item_memo", None))
    return type(example), example.dtype, example.device, sizes, flags


def sharing(examples: Sequence[Any]) -> tuple[int, ...]:
    """For each example, the position of the first one that has the same storage."""
    firsts: dict[int, int] = {}
    is_plain = [isinstance(one, Tensor) and one.layout == torch.strided for one in examples]
    return tuple(firsts.setdefault(memory_of(one), n) if is_plain[n] else n for n, one in enumerate(examples))


def may_be(size: torch.SymInt, number: int) -> bool:
    """Whether the guards so far allow it."""
    shape_env, symbol = size.node.shape_env, size.node.expr
    refuted = any(guard.expr.xreplace({symbol: sympy.Integer(number)}) == sympy.false for guard in shape_env.guards)
    return not refuted and number in shape_env.var_to_range[symbol]


def substituted(example: Any, size: torch.SymInt, number: int) -> Any:
    """The example as it would be if a symbol had a value."""
    shape_env, replacement = size.node.shape_env, {size.node.expr: sympy.Integer(number)}

    def settle(part: Any) -> Any:
        if not isinstance(part, torch.SymInt) or size.node.expr not in part.node.expr.free_symbols:
            return part
        expression = part.node.expr.xreplace(replacement)
        hint = expression.xreplace(shape_env.backed_var_to_val)
        return shape_env.create_symintnode(expression, hint=int(hint) if hint.is_Integer else None)

    if not isinstance(example, Tensor) or size.node.expr not in symbols_in(example):
        return settle(example)
    shape, strides = ([settle(part) for part in parts] for parts in (example.shape, example.stride()))
    with example.fake_mode:  # type: ignore[attr-defined]
        fake = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
        return fake.requires_grad_(example.requires_grad)


def dense_order(example: Tensor) -> tuple[int, ...] | None:
    """A tensor's dimensions from the outermost in memory, or None if it has gaps or overlaps."""
    order: list[int] = []
    step: Any = 1
    left = [n for n in reversed(range(example.dim())) if not statically_known_true(example.shape[n] == 1)]
    while left:
        found = next((n for n in left if _is_stride(example.stride(n), step)), None)
        if found is None:
            return None
        left.remove(found)
        order.insert(0, found)
        step = step * example.shape[found]
    return (*(n for n in range(example.dim()) if n not in order), *order)


def _is_stride(stride: Any, product: Any) -> bool:
    """Torch writes `max(1, size)` in a stride where the size may be 0."""

    def plain(number: Any) -> Any:
        expression = number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)
        return expression.replace(lambda part: type(part).__name__ == "Max" and part.args[0] == 1, lambda m: m.args[-1])

    return bool(sympy.expand(plain(stride) - plain(product)) == 0)
