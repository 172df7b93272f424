"""Where torch takes a symbolic size for granted, and adds no guard."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo import utils
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from lampwork.frontend.dynamo.fixes import ones
from lampwork.frontend.dynamo.fixes.hooks import break_graph
from lampwork.support.pytorch import aten
from lampwork.support.pytorch.patches import patched
from lampwork.support.trees import leaves

_SQUEEZES = ("squeeze", "squeeze_", "squeeze_copy")
_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


class NeedsSpecialSizes(Exception):
    """This trace is only right if sizes of 0 and 1 are told apart from the others."""


def guard_special_sizes(graph: fx.GraphModule, shape_env: ShapeEnv, written: set[int]) -> None:
    """Makes sound a trace in which sizes of 0 and 1 were symbolic like any other.

    Such a trace assumes without a guard that no tensor is empty, that `squeeze` removes no symbolic dimension, and that
    a reshape which must copy at other sizes does so at 1. `written` are the storages that the graph writes to.
    """
    for symbol in list(shape_env.var_to_sources):
        is_size = ones.is_size(shape_env, symbol)
        if is_size and shape_env.backed_var_to_val[symbol] < 1:
            raise NeedsSpecialSizes
        if is_size:  # as a range, since sympy has been told that the symbol is positive and drops `symbol >= 1`
            shape_env._update_var_to_range(symbol, ValueRanges(1, int_oo))
    arguments, results = (
        _storages(graph.graph.find_nodes(op="placeholder")),
        _storages(graph.graph.output_node().all_input_nodes),
    )
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            sizes = _squeezed_sizes(node)
            if _operator_name(node) in _MAY_COPY and (source := _storages(node.all_input_nodes[:1])) != (
                copy := _storages([node])
            ):
                is_seen = (source | copy) & written or (copy <= results and source <= arguments | results)
                sizes = (
                    node.all_input_nodes[0].meta["example_value"].shape if is_seen and not _always_copies(node) else ()
                )
            if _copies_needlessly(node):
                raise NeedsSpecialSizes
            for size in sizes:
                if isinstance(size, torch.SymInt) and size.node.has_hint() and size == 1:
                    raise NeedsSpecialSizes


def _storages(nodes: Sequence[fx.Node]) -> set[int]:
    examples = (node.meta.get("example_value") for node in nodes)
    return {aten.memory_of(x) for x in examples if isinstance(x, torch.Tensor) and aten.has_memory(x)}


def checking_sizes() -> contextlib.AbstractContextManager[Any]:
    """Breaks the graph where torch would take a size for granted.

    At `nonzero().squeeze()` it assumes that a size from data is not 1. At a batch norm it reads a second size whether
    or not there is one, which can crash the process. At `unique_consecutive` along a negative dimension it gets the
    rank wrong, and at `tensor_split` it leaves out the sizes that it reads from a tensor of places.
    """
    run_node = utils.run_node

    def run_checked(tracer: Any, node: fx.Node, *rest: Any) -> Any:
        name, (args, keywords) = _operator_name(node), rest[:2]
        if name == "batch_norm" and node.all_input_nodes[0].meta["example_value"].dim() < 2:
            raise RuntimeError("batch_norm needs an input with at least two dimensions")
        if name == "unique_consecutive" and ((*args[3:4], keywords.get("dim"))[0] or 0) < 0:
            break_graph("unique_consecutive along a negative dimension runs in Python; count the dimension from 0")
        if name == "tensor_split" and any(
            isinstance(x, torch.Tensor) and x.dim() for x in leaves((args, keywords))[1:]
        ):
            break_graph("tensor_split at places that are in a tensor runs in Python")
        for size in _squeezed_sizes(node):
            if isinstance(size, torch.SymInt) and not size.node.has_hint():
                bool(size == 1)  # it raises, unless a `torch._check` has settled it
        return run_node(tracer, node, *rest)

    return patched(utils, run_node=run_checked)


def _always_copies(node: fx.Node) -> bool:
    """Whether a reshape copies even where every symbolic size is 1, as one of repeated heads does."""

    def at_one(size: Any) -> int:
        expression = size.node.expr if isinstance(size, torch.SymInt) else None
        return int(
            size if expression is None else expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.S.One))
        )

    source, result = (one.meta["example_value"] for one in (node.all_input_nodes[0], node))
    sizes = [size for size in (*source.shape, *result.shape) if isinstance(size, torch.SymInt)]
    if _operator_name(node) != "reshape" or any(at_one(size) != 1 for size in sizes):
        return False
    shape, strides, target = (list(map(at_one, part)) for part in (source.shape, source.stride(), result.shape))
    with _disable_current_modes():
        return (
            math.prod(shape) == math.prod(target)
            and not torch.empty_strided(shape, strides, device="meta").reshape(target)._is_view()
        )


def _copies_needlessly(node: fx.Node) -> bool:
    """Whether a reshape copies where eager gives a view, for want of a guard that two products of sizes are equal."""
    if _operator_name(node) == "linalg_tensorinv":  # it ends in a reshape that only splits dimensions
        return not node.meta["example_value"]._is_view()
    if _operator_name(node) not in ("reshape", "reshape_as"):
        return False
    source, result = (one.meta.get("example_value") for one in (node.all_input_nodes[0], node))
    if not (isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor)) or result._is_view():
        return False
    parts: list[Any] = [source.shape, source.stride(), result.shape]
    shape, strides, target = ([n.node.hint if isinstance(n, torch.SymInt) else n for n in part] for part in parts)
    if None in (*shape, *strides, *target) or any(
        hint == 1 and not isinstance(n, int) for hint, n in zip(shape, parts[0], strict=True)
    ):
        return False  # a size of 1 is meant to share the graph of larger ones
    with _disable_current_modes():
        return torch.empty_strided(shape, strides, device="meta").reshape(target)._is_view()


def _operator_name(node: fx.Node) -> str:
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0] if is_call else ""


def _squeezed_sizes(node: fx.Node) -> Sequence[int | torch.SymInt]:
    if _operator_name(node) not in _SQUEEZES:
        return ()
    tensor, *dims = [*node.args, *node.kwargs.values()]
    sizes: Any = node.all_input_nodes[0].meta["example_value"].shape
    dims = list(dims[0]) if dims and isinstance(dims[0], list | tuple) else dims
    named = isinstance(tensor, fx.Node) and dims and all(type(dim) is int for dim in dims)
    # A write to the shape, here or later, has changed the example, and then the numbers mean other dimensions.
    reshaped = any(str(user.target).endswith("_") for user in node.all_input_nodes[0].users)
    return [sizes[dim] for dim in dims] if named and sizes and not reshaped else list(sizes)
