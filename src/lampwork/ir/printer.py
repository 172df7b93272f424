"""Writes a graph as text."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from lampwork.ir.nodes import Graph, Node, Value, enclosing_loops

_COMMON_FIELDS = {field.name for field in dataclasses.fields(Node)}


def attributes(node: Node) -> Iterator[tuple[str, Any]]:
    """What a node has besides operands, results and a source line."""
    return ((name, value) for name, value in vars(node).items() if name not in _COMMON_FIELDS)


def format_type(value: Value) -> str:
    text = f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
    if value.innermost not in (None, value.rank - 1):
        return f"{text} innermost {value.innermost}"
    return text if value.pinned is None else f"{text} strides {list(value.pinned)}"


def format_node(node: Node, names: dict[Value, str]) -> str:
    results = [f"{names.setdefault(value, f'%{len(names)}')}: {format_type(value)}" for value in node.results]
    arguments = [names.get(value, "%?") for value in node.operands]
    arguments += [f"{name}={getattr(value, '__name__', value)}" for name, value in attributes(node)]
    call = f"{type(node).__name__}({', '.join(arguments)})"
    return f"{', '.join(results)} = {call}" if results else call


def format_graph(graph: Graph) -> str:
    lines = [
        f"{symbol} = argument {source.position}, {source.attribute} {source.dimension}"
        for symbol, source in graph.symbols.items()
    ]
    names: dict[Value, str] = {}
    origin = None
    for node, loops in enclosing_loops(graph).items():
        indent = "    " * len(loops)
        if node.origin and node.origin != origin:
            origin = node.origin
            lines.append(f"{indent}# {PurePath(origin.file).name}:{origin.line}: {origin.text}")
        lines.append(indent + format_node(node, names))
    return "\n".join(lines)
