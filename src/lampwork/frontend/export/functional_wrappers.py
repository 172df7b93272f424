"""Opens what `run_decompositions` wraps: an operator that writes to an argument, and one that has effects."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_dense, auto_functionalized_v2_dense

from lampwork.frontend.aten import control
from lampwork.frontend.aten.fake_run import example_of


def unwrap(node: fx.Node) -> None:
    """Makes such a node call a plain function, which tracing sees into. Any other node is left alone."""
    name = control.name_of(node.target) if callable(node.target) else None
    if name == "auto_functionalized":
        node.target = auto_functionalized_dense
    elif name == "auto_functionalized_v2":
        bases: Any = node.kwargs["_all_bases"]
        results = example_of(node)  # they end with the bases as traced; a weight or an input may now lie otherwise
        traced = results[len(results) - len(bases) :] if bases else ()
        layouts = [None if one is None else (one.stride(), one.storage_offset()) for one in traced]
        node.target, node.args = _call_on_copies, (*node.args, layouts)
    elif name == "with_effects":
        node.target, node.args = _call_in_order, node.args[1:]


def _call_in_order(operator: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
    """None stands for the token, which only kept the order that a backend keeps anyway."""
    result = operator(*args, **keywords)
    return (None, *result) if isinstance(result, tuple) else (None, result)


def _call_on_copies(operator: Any, layouts: list[Any], /, *, _all_bases: list[Any], **keywords: Any) -> Any:
    """The operator's arguments are given as strides into the bases, so each copy is laid out as its base was traced."""
    copies = [None if base is None else _copy(base, *layout) for base, layout in zip(_all_bases, layouts, strict=True)]
    return auto_functionalized_v2_dense(operator, (), _all_bases=copies, **keywords)


def _copy(base: Tensor, strides: Any, offset: Any) -> Tensor:
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(base.shape, strides, strict=True))
    return base.new_empty(torch.sym_max(length, 0)).as_strided(base.shape, strides, offset).copy_(base)


PLAIN_FORMS = (auto_functionalized_dense, _call_on_copies, _call_in_order)
"""What such nodes call afterwards."""
