"""A package lays out its weights and inputs anew. This refuses a model whose answers would depend on that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lampwork.frontend.aten import control
from lampwork.frontend.aten.fake_run import example_of
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.differences import size_hint
from lampwork.support.trees import leaves

_PASSING_OPERANDS_ON = ("cond", "wrap_with_set_grad_enabled", "wrap_with_autocast")
_VIEWS_OR_COPIES = tuple(
    f"aten::{name}" for name in ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous")
)


class _Moved(NamedTuple):
    source: str
    has_other_strides: bool
    """If this is false, the tensor only started elsewhere in its storage."""


def require_traced_layouts(module: fx.GraphModule, laid_anew: Mapping[fx.Node, tuple[str, Any]]) -> None:
    """`laid_anew` has, for each placeholder, its name for the user and what takes its place."""
    moved = {}
    for node, (name, copy) in laid_anew.items():
        if isinstance(traced := example_of(node), Tensor):
            has_other_strides = _strides(traced) != _strides(example_of(copy))
            if has_other_strides or _has_offset(node):
                moved[node] = _Moved(name, has_other_strides)
    _follow(module, moved)


def _follow(module: fx.GraphModule, moved: dict[fx.Node, _Moved]) -> None:
    """`as_strided` means other elements once a weight or an input, and so what follows from it, lies otherwise."""
    for node in module.graph.nodes:
        if not (sources := [moved[one] for one in node.all_input_nodes if one in moved]):
            continue
        worst = max(sources, key=lambda one: one.has_other_strides)
        if aten.name_of_target(node.target).startswith("aten::as_strided"):
            if worst.has_other_strides:
                raise PackageError(f"as_strided depends on how {worst.source} lies in memory; make that contiguous")
            if _names_an_offset(node):
                raise PackageError(f"as_strided depends on where {worst.source} starts in its storage; clone that")
        if worst.has_other_strides and aten.name_of_target(node.target) in _VIEWS_OR_COPIES and _shows_sharing(node):
            raise PackageError(
                f"whether {node.name} is a view or a copy depends on how {worst.source} lies in memory, "
                "and the model writes to it; make that contiguous"
            )
        if name := control.name_of(node.target):
            _follow_subgraphs(module, node, moved, None if name in _PASSING_OPERANDS_ON else worst)
        if worst.has_other_strides and node.target is not torch.ops.aten.contiguous.default:
            moved[node] = worst
        elif _has_offset(node):
            moved[node] = worst._replace(has_other_strides=False)


def _follow_subgraphs(module: fx.GraphModule, node: fx.Node, moved: dict[fx.Node, _Moved], each: _Moved | None) -> None:
    """In a loop, any operand may come to follow from any other. Then `each` is what they all count as."""
    for read in node.all_input_nodes:
        if read.op == "get_attr" and isinstance(subgraph := getattr(module, str(read.target), None), fx.GraphModule):
            placeholders = subgraph.graph.find_nodes(op="placeholder")
            operands = zip(reversed(placeholders), reversed(list(leaves(node.args))), strict=False)
            passed = {inner: moved[outer] for inner, outer in operands if outer in moved}
            _follow(subgraph, dict.fromkeys(placeholders, each) if each else passed)


def _shows_sharing(view: fx.Node) -> bool:
    """Whether its memory or its input's is written later, while the input's can still be seen."""
    base = _memory(view.all_input_nodes[0])
    either = base | _memory(view)
    later = {node for node in view.graph.nodes if node > view}
    calls = ((node.target, node.args, node.kwargs) for node in later if isinstance(node.target, aten.Operator))
    written = (one for call in calls if call[0]._schema.is_mutable for one in leaves(aten.written(*call)))
    if not any(isinstance(one, fx.Node) and _memory(one) & either for one in written):
        return False
    earlier = (node for node in view.graph.nodes if node < view and _memory(node) & base)
    return any(node.op == "placeholder" or not later.isdisjoint(node.users) for node in earlier)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [one for one in leaves(example_of(node)) if isinstance(one, Tensor) and one.layout == torch.strided]


def _memory(node: fx.Node) -> set[int]:
    return set(map(aten.memory_of, _tensors(node)))


def _strides(tensor: Tensor) -> list[str]:
    """A tensor's strides as text, since comparing symbolic strides would add guards."""
    return [str(stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if str(size) != "1"]


def _has_offset(node: fx.Node) -> bool:
    return any(size_hint(one.storage_offset(), fallback=1) for one in _tensors(node))


def _names_an_offset(node: fx.Node) -> bool:
    """Whether a call of the `as_strided` family gives a storage offset, which is the last parameter of each."""
    return not isinstance(node.target, aten.Operator) or aten.bind(node.target, node.args, node.kwargs)[-1] is not None
