"""Runs the captured graph in torch, operator by operator: for telling a fault of capture from one of the compiler."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from lampwork.runtime.executable import Executable, Run
from lampwork.support import importable
from lampwork.support.config import Options
from lampwork.support.pytorch.literals import Inexpressible
from lampwork.support.pytorch.state import modes_restored_on_error


def compile_eager(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Executable:
    return Executable(run_in_torch(graph))


def run_in_torch(graph: fx.GraphModule) -> Run:
    """A graph has a `with` block as a node at each end, so an error inside one would leave its setting changed."""
    _ = graph.code  # Dynamo puts off generating `forward` until someone asks for the code
    forward: Run = graph.forward
    names = (getattr(node.target, "__name__", "") for node in graph.graph.nodes)
    if not any(name.startswith(("_set_grad_enabled", "_enter_")) for name in names):
        return forward

    def run(*arguments: Any) -> Sequence[Any]:
        with modes_restored_on_error():
            return forward(*arguments)

    return run


def graph_to_json(graph: fx.GraphModule) -> dict[str, Any]:
    """The Python that FX writes for a graph. Raises `Inexpressible` if it needs an object of this process."""
    if any(node.op in ("get_attr", "call_module") for node in graph.graph.nodes):
        raise Inexpressible("it holds a tensor or a graph of its own")
    code = graph.graph.python_code("self")
    used = set(re.findall(r"\w+", code.src))
    return {
        "source": code.src,
        "names": {name: importable.describe(x) for name, x in code.globals.items() if name in used},
    }


def run_from_json(data: dict[str, Any]) -> Run:
    def run(*arguments: Any) -> Sequence[Any]:
        scope = {name: importable.find(described) for name, described in data["names"].items()}
        exec(data["source"], scope)
        with modes_restored_on_error():
            return scope["forward"](None, *arguments)  # type: ignore[no-any-return]

    return run
