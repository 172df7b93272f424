"""Cuts an FX graph before and after each of some nodes. Nodes keep their order, so writes do too.

a = f(x); op(a, out); b = g(out, a)   ->   [a = f(x)]  [op(a, out)]  [b = g(out, a)]
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from lampwork.frontend.aten import examples
from lampwork.frontend.aten.fake_run import example_of
from lampwork.runtime.executable import UNGUARDED
from lampwork.support.pytorch import aten

_SET_GRAD_MODE = "_set_grad_enabled"


class Unsplittable(Exception):
    """The graph must stay whole. Its split operators still run at each call, from inside it."""


@dataclass(eq=False)
class Piece:
    is_live: bool
    modes: list[fx.Node]
    """The earlier nodes that switched grad mode, autocast or the like, and are still in force."""
    nodes: list[fx.Node] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    is_whole: bool = False


def split(graph: fx.GraphModule, live: Collection[fx.Node], *, joins_live: bool = False) -> list[Piece]:
    """Each live node is a piece, unless `joins_live` makes one of those that follow each other."""
    pieces: list[Piece] = []
    homes: dict[fx.Node, Piece] = {}
    modes: list[fx.Node] = []
    for node in graph.graph.nodes:
        if node.op in ("placeholder", "output") or _is_copied_where_needed(node):
            continue
        if _is_switch(node):
            modes = _after_switch(modes, node)
        if node.target is operator.getitem and isinstance(example_of(node.args[0]), tuple | list):
            homes[node] = homes[node.args[0]]
        elif node in live and joins_live and pieces and pieces[-1].is_live and pieces[-1].modes == modes:
            homes[node] = pieces[-1]
        elif node in live:
            pieces.append(homes.setdefault(node, Piece(True, modes)))
        elif pieces and not pieces[-1].is_live:
            homes[node] = pieces[-1]
        elif not _is_switch(node):  # alone it makes no piece, since the next one starts with what is in force
            pieces.append(homes.setdefault(node, Piece(False, modes)))
        if node in homes:
            homes[node].nodes.append(node)
    if len(pieces) > 1:
        _require_splittable(graph, modes, live)
    _connect(graph, pieces, homes)
    return pieces


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def _is_switch(node: fx.Node) -> bool:
    return _name(node) == _SET_GRAD_MODE or (
        _name(node).startswith(("_enter_", "_exit_")) and "dual" not in _name(node)
    )


def _after_switch(modes: list[fx.Node], node: fx.Node) -> list[fx.Node]:
    if _name(node).startswith("_exit_"):
        return [one for one in modes if one not in node.all_input_nodes]
    if _name(node) == _SET_GRAD_MODE and modes and _name(modes[-1]) == _SET_GRAD_MODE and modes[-1].args != node.args:
        return modes[:-1]
    return [*modes, node]


def _is_copied_where_needed(node: fx.Node) -> bool:
    """Constants, and floats that follow from the arguments: a backend cannot take those, but it can work them out."""
    if node.op == "get_attr":
        return True
    if not isinstance(example_of(node), torch.SymFloat):
        return False
    if node.target == "item":
        return node.all_input_nodes[0].op == "placeholder" and not examples.depends_on_data(example_of(node))
    return all(
        _is_copied_where_needed(one) or isinstance(example_of(one), torch.SymInt) for one in node.all_input_nodes
    )


def users_of_target(node: fx.Node) -> list[fx.Node]:
    """The nodes that use the tensor which this one changes. Its example has the shape that it ends with."""
    target = example_of(node.kwargs.get("out", node.args[0]) if node.args else node)  # type: ignore[arg-type]
    calls = (one for one in node.graph.nodes if one.op != "output")
    return [one for one in calls if any(example_of(given) is target for given in one.all_input_nodes)]


def _require_splittable(graph: fx.GraphModule, final_modes: list[fx.Node], live: Collection[fx.Node]) -> None:
    if final_modes:
        raise Unsplittable("it leaves grad mode or autocast changed")
    for node in graph.graph.nodes:
        if aten.reshapes_in_place(aten.name_of_target(node.target)) and not all(
            one in live for one in users_of_target(node)
        ):
            raise Unsplittable(f"{node.target} changes a tensor's shape in place")


def _connect(graph: fx.GraphModule, pieces: list[Piece], homes: dict[fx.Node, Piece]) -> None:
    placeholders = graph.graph.find_nodes(op="placeholder")
    givers = {symbol: placeholders[source.position] for symbol, source in examples.symbol_sources(placeholders).items()}

    def sources(node: fx.Node) -> list[fx.Node]:
        found = [one for one in node.all_input_nodes if not _is_switch(one)]
        return [far for one in found for far in (sources(one) if _is_copied_where_needed(one) else [one])]

    for piece in pieces:
        used = [one for node in piece.nodes for one in sources(node) if homes.get(one) is not piece]
        if not piece.is_live:  # a size such as `2 * n` does not give `n`
            symbols = {symbol for one in used for symbol in examples.symbols_in(example_of(one))}
            given = examples.symbol_sources(used)
            for symbol, node in reversed(givers.items()):
                if symbol in symbols and not (symbol in given and isinstance(example_of(node), Tensor)):
                    used.insert(0, node)
        piece.inputs = list(dict.fromkeys(used))

    returned = graph.graph.output_node().all_input_nodes
    if any(node not in homes and node.op != "placeholder" for node in returned):
        raise Unsplittable("it returns a constant")
    crossing = {*returned, *(one for piece in pieces for one in piece.inputs)}
    for piece in pieces:
        piece.outputs = [node for node in piece.nodes if node in crossing]
        for node in piece.outputs:
            if not isinstance(example_of(node), Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
                raise Unsplittable(f"{node.name} is no tensor or number, and would pass between pieces")


def as_graph(root: fx.GraphModule, piece: Piece) -> fx.GraphModule:
    """A piece by itself. It switches to the modes that it starts in, and back from those that it ends in."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in piece.inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update({"example_value": example_of(node), examples.WEIGHT: examples.is_weight(node)})
        copies[node].meta.update(
            {examples.NAME: examples.weight_name(node), examples.CHOICE: node.meta.get(examples.CHOICE)}
        )

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    modes: list[fx.Node] = []
    for node in (*piece.modes, *piece.nodes):
        copy(node)
        modes = _after_switch(modes, node) if _is_switch(node) else modes
    for node in reversed([] if piece.is_whole else modes):
        if _name(node) == _SET_GRAD_MODE:
            graph.call_function(node.target, (not node.args[0],))  # type: ignore[arg-type]
        else:
            closing = next(user for user in node.users if _is_switch(user))
            graph.call_function(closing.target, (copies[node],))  # type: ignore[arg-type]
    graph.output(tuple(copies[node] for node in piece.outputs))
    return fx.GraphModule(root, graph)


def fingerprint(graph: fx.GraphModule) -> Hashable:
    """A key that is equal for pieces that can share a build."""
    numbers = {node: number for number, node in enumerate(graph.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            return examples.summary(example_of(node)), *map(
                node.meta.get, (UNGUARDED, examples.WEIGHT, examples.CHOICE)
            )
        if node.meta.get("unbacked_bindings"):
            return object()  # its symbols are its own
        # As text, since 1 == 1.0 and 0.0 == -0.0.
        return node.op, node.target, repr(fx.node.map_arg((node.args, node.kwargs), lambda one: range(numbers[one])))

    shared = examples.sharing([example_of(node) for node in graph.graph.find_nodes(op="placeholder")])
    return tuple(map(describe, numbers)), shared
