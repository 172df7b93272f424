"""A run of a captured graph's nodes, as the source of a module. Bisecting compiles these, and writes out the last."""

from __future__ import annotations

import math
import operator
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from lampwork.frontend.aten.examples import is_weight
from lampwork.frontend.aten.fake_run import example_of, source_line
from lampwork.frontend.aten.symbolic import SYMBOLIC
from lampwork.support.trees import leaves

_NAMESPACES = (operator, torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, math)
_MODULE = """\
{imports}


class Excerpt(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, weight in weights.items():
            self.register_buffer(name, weight)

    def forward({parameters}):
{body}
"""


@dataclass(frozen=True)
class Excerpt:
    source: str
    nodes: Sequence[fx.Node]
    weights: dict[str, Tensor]
    inputs: tuple[Any, ...]

    def module(self, weights: Mapping[str, Tensor]) -> nn.Module:
        scope: dict[str, Any] = {"__name__": "lampwork_excerpt"}
        exec(compile(self.source, "<excerpt>", "exec"), scope)
        module: nn.Module = scope["Excerpt"](weights)
        return module


class Steps:
    """The calls in a graph, in order. A cut is a place between two, at which every live value can be saved."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.given = dict(zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.graph.find_nodes(op="get_attr"):
            if isinstance(held := attrgetter(str(node.target))(graph), Tensor):
                self.given[node] = held.detach()
        self.nodes = [node for node in graph.graph.nodes if node not in self.given and node.op != "output"]
        places = {node: place for place, node in enumerate(self.nodes)}
        self.last_use = {
            node: max((places.get(user, len(places)) for user in node.users), default=place)
            for node, place in places.items()
        }
        spans = (range(places[node] + 1, end + 1) for node, end in self.last_use.items() if not _is_data(node))
        self.cuts = sorted(set(range(len(places) + 1)).difference(*spans))

    def live_at(self, cut: int) -> list[fx.Node]:
        return [node for node in self.nodes[:cut] if self.last_use[node] >= cut]

    def excerpt(self, nodes: Sequence[fx.Node], results: Sequence[fx.Node], values: Mapping[fx.Node, Any]) -> Excerpt:
        """`values` has those of the nodes before these."""
        inside = set(nodes)
        needed = [*(operand for node in nodes for operand in node.all_input_nodes), *results]
        outside = [node for node in dict.fromkeys(needed) if node not in inside]
        weights = [node for node in outside if is_weight(node) and isinstance(values[node], Tensor)]
        inputs = [node for node in outside if node not in weights]
        printer = _Printer(set(weights))
        body = textwrap.indent(printer.block(nodes, tuple(results)), " " * 8)
        source = _MODULE.format(
            imports="\n".join(f"import {name}" for name in sorted(printer.modules)),
            parameters=", ".join(["self", *(node.name for node in inputs)]),
            body=body,
        )
        return Excerpt(source, nodes, {node.name: values[node] for node in weights}, tuple(map(values.get, inputs)))


def _is_data(node: fx.Node) -> bool:
    """Unlike an open autocast context, or the graph of a branch."""
    example = example_of(node)
    return example is not None and all(isinstance(x, (Tensor, int, float, *SYMBOLIC)) for x in leaves(example))


class _Printer:
    def __init__(self, weights: set[fx.Node]) -> None:
        self.weights, self.modules = weights, {"torch"}

    def block(self, nodes: Sequence[fx.Node], result: Any) -> str:
        lines, shown = [], None
        for node in nodes:
            if (origin := source_line(node)) and origin != shown:
                lines.append("# " + " ".join(str(shown := origin).replace("\0", "").splitlines()))
            lines.append(self.function(node) if node.op == "get_attr" else f"{node.name} = {self.call(node)}")
        return "\n".join([*lines, f"return {self.literal(result)}"])

    def function(self, node: fx.Node) -> str:
        """A branch, or the body of a loop."""
        graph: fx.Graph = attrgetter(str(node.target))(node.graph.owning_module).graph
        *body, last = (one for one in graph.nodes if one.op != "placeholder")
        parameters = ", ".join(one.name for one in graph.find_nodes(op="placeholder"))
        return f"def {node.name}({parameters}):\n" + textwrap.indent(self.block(body, last.args[0]), " " * 4)

    def call(self, node: fx.Node) -> str:
        arguments = [*map(self.literal, node.args), *(f"{k}={self.literal(v)}" for k, v in node.kwargs.items())]
        function = f"{arguments.pop(0)}.{node.target}" if node.op == "call_method" else self.qualified(node.target)
        return f"{function}({', '.join(arguments)})"

    def qualified(self, function: Any) -> str:
        name, module = function.__name__, function.__module__ or ""
        if module.startswith(("torch._ops", "torch.ops")):
            return f"torch.ops.{'higher_order.' * ('higher_order' in module)}{function}"
        public = next((one.__name__ for one in _NAMESPACES if getattr(one, name, None) is function), None)
        if not (public or module).startswith("torch."):
            self.modules.add(public or module)
        return f"{public or module}.{name}"

    def literal(self, value: Any) -> str:
        match value:
            case fx.Node():
                return f"self.{value.name}" if value in self.weights else value.name
            case tuple():
                return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(map(self.literal, value))}]"
            case dict():
                return "{" + ", ".join(f"{key!r}: {self.literal(item)}" for key, item in value.items()) + "}"
            case slice():
                return f"slice{self.literal((value.start, value.stop, value.step))}"
            case float() if not math.isfinite(value):
                return f"float('{value}')"
            case torch.device():
                return f"torch.device('{value}')"
        return self.qualified(value) if callable(value) else repr(value)
