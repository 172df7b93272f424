"""Finds the fewest nodes that must run in torch, for the rest of a graph to be compiled."""

from __future__ import annotations

from torch import Tensor, fx

from lampwork.dispatch.pieces.splitting import users_of_target
from lampwork.frontend.aten.fake_run import example_of, is_transform, qualified_name, source_line
from lampwork.frontend.aten.recorder import require_plain
from lampwork.ir.aten_calls import Unlowerable
from lampwork.support.pytorch import aten
from lampwork.support.trees import leaves


def nodes_for_torch(graph: fx.GraphModule, obstacle: Unlowerable) -> list[fx.Node]:
    calls = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    found = {node for node in calls if not all(map(_is_plain, (node, *node.all_input_nodes)))}

    # A transform is a state of torch's dispatcher, which must not see what is compiled. A leaf that it is taken
    # with respect to must be a real one.
    marks = [n for n, node in enumerate(calls) if is_transform(node) or "tensors_hooks" in qualified_name(node)]
    marks = sorted(marks + [n for n, node in enumerate(calls) if marks and node.target == "requires_grad_"])
    found.update(calls[marks[0] : marks[-1] + 1] if marks else ())

    blamed = obstacle.node
    for node in () if found else calls:
        if blamed is None:
            is_guilty = obstacle.origin is not None and source_line(node) == obstacle.origin
        else:  # each layer would meet the same obstacle
            is_guilty = (node.target, source_line(node)) == (blamed.target, source_line(blamed))
        if is_guilty:
            found.add(node)
    for node in calls:
        if aten.reshapes_in_place(aten.name_of_target(node.target)) or (node in found and "out" in node.kwargs):
            found.update(users_of_target(node) if found else ())
    return [node for node in calls if node in found]


def _is_plain(node: fx.Node) -> bool:
    try:
        for example in leaves(example_of(node)):
            if isinstance(example, Tensor):
                require_plain(example)
    except Unlowerable:
        return False
    return True
